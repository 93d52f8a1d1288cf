import pytest

from banditflow import Client
from banditflow.errors import ConfigError
from banditflow.serving import process
from tests.rig import Rig
from tests.serving.servers import as_process, connect, eventually, free_port, logged, metric


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.slow
def test_a_folder_is_served_by_name_and_a_broken_file_stops_no_other(tmp_path, monkeypatch, workers):
    monkeypatch.setenv("BANDITFLOW_TOKEN", "sesame")
    (folder := tmp_path / "experiments").mkdir()
    rigs = {name: Rig(tmp_path / name, name=name, actions=[f"{name}-a", f"{name}-b"]) for name in "xyz"}
    for name, rig in rigs.items():
        (folder / f"{name}.yaml").symlink_to(rig.config)
    (folder / "zz.yml").write_text("name: x\nstore: twin")
    (folder / "garbled.yaml").write_text("name: mail\nstore: *")
    (folder / "a-draft.yaml").write_text("name: y\nstore: y\nsplit: 2")
    (folder / "dangling.yaml").symlink_to(tmp_path / "gone")
    (folder / "zy.yaml").write_text(f"name: copy\nstore: {rigs['x'].store.root}")
    whole = rigs["z"].config.read_text()
    rigs["z"].config.write_text(f"{whole}split: 2")

    with as_process(folder, port := free_port(), "--workers", workers) as server, connect(port) as http:
        assert http.get("/metrics").status_code == http.post("/x/decide").status_code == 401
        http.headers["Authorization"] = "Bearer sesame"
        for name in "xyy":
            with Client(f"http://127.0.0.1:{port}/{name}", timeout=60) as client:
                assert client.decide([1]).action.startswith(name)
        assert http.get("/y/model").json()["experiment"] == "y"
        assert http.get("/y/openapi.json").json()["servers"] == [{"url": "/y"}]
        assert [metric(http, "decisions_total", experiment=name) for name in "xyz"] == [1, 2, 0]
        assert 'experiment="x"' not in http.get("/y/metrics").text
        assert {http.get(f"/{name}/model").status_code for name in ("z", "mail", "copy", "none")} == {503}
        assert metric(http, "model_stale", experiment="mail") == 1
        assert metric(http, "model_stale", experiment="z") == 1

        rigs["z"].config.write_text(whole)
        eventually(lambda: http.post("/z/decide", json={"observation": [1]}).is_success)
        server.terminate(), server.wait(60)
    assert [len(logged(rig, "decisions")) for rig in rigs.values()] == [1, 2, 1]
    log = (tmp_path / "server.log").read_text()
    assert ("split is 2" in log, "zz.yml cannot be loaded" in log, "Traceback" in log) == (True, True, False)


def test_files_that_are_missing_or_name_two_ports_are_refused(tmp_path):
    files = [
        Rig(tmp_path / name, name=name, serving={"url": f"http://127.0.0.1:{port}/{name}"}).config
        for name, port in (("x", 8001), ("y", 8001), ("z", 8002))
    ]
    assert process._agreed_port(files[:2]) == 8001
    with pytest.raises(ConfigError, match=r"\[8001, 8002]. Give --port"):
        process._agreed_port(files)
    for configs, fault in (([files[0], tmp_path / "slip.yaml"], "does not exist"), ([tmp_path], "holds no")):
        with pytest.raises(ConfigError, match=fault):
            process.serve(configs, "127.0.0.1", 0, 1)
