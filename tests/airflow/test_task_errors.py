"""How the log of a red task ends."""

import re

import pytest

from banditflow.airflow.task_errors import LINE_WIDTH, wrap
from banditflow.demo.home import free_port
from banditflow.steps import train
from tests.airflow.test_dag import run as run
from tests.rig import decision, reward

pytestmark = pytest.mark.xdist_group("dag")


def test_lines_fit_the_screen_but_a_path_or_a_command_stays_whole():
    path, command = "/a-long" * 20, "`banditflow rollback offers.yaml --to uniform`"
    for padding in range(30):
        text = f"{'word ' * padding}Run {command} on {path} now.\nThen wait."
        lines = wrap(text).split("\n")
        assert " ".join(lines) == text.replace("\n", " ")
        assert [line for line in lines if len(line) > LINE_WIDTH] == [path]
        assert any(command in line for line in lines)
        assert lines[-1] == "Then wait."


@pytest.mark.slow
def test_a_mistake_gives_advice_with_the_forms_field_and_no_traceback(rig, run, capsys):
    rig.log("decisions", [decision(1), decision(2), b"{"]), rig.log("rewards", [reward(1)])
    told = rig.folder / "told"
    callback = f"lambda context: open({str(told)!r}, 'w').write(str(context['exception']))"
    source = (
        f"continual_learning_dag({str(rig.config)!r}, default_args={{'on_failure_callback': {callback}}})"
    )
    assert (run(1, source, split=0.5)["join"], run.tries["join"]) == ("failed", 1)
    output = capsys.readouterr().out
    assert "Traceback" not in output
    assert wrap(told.read_text()) in output
    assert re.fullmatch(r'.*"Split".* 0\.5\.\n.*malformed.*\n.*"Ignore health checks".*', told.read_text())


@pytest.mark.slow
def test_a_refused_rollback_names_the_model_by_number_and_a_bug_keeps_its_traceback(
    rig, run, capsys, monkeypatch
):
    rig.cycle(0)
    assert run(action="rollback")["deploy"] == "failed"
    output = " ".join(capsys.readouterr().out.split())
    assert re.search(r'#1 is live\..*"Model"', output)
    assert "Traceback" not in output

    monkeypatch.setattr(train, "run", lambda *_: 1 / 0)
    source = f"continual_learning_dag({str(rig.config)!r}, default_args={{'retries': 0}})"
    assert run(source=source)["train"] == "failed"
    assert re.search("Traceback.*ZeroDivisionError", capsys.readouterr().out, re.S)


@pytest.mark.slow
@pytest.mark.parametrize("deferrable", [True, False])
def test_a_server_that_never_gets_the_model_gives_advice_and_no_traceback(rig, run, capsys, deferrable):
    rig.configure(serving={"url": f"http://127.0.0.1:{free_port()}"})
    source = (
        "from airflow.sdk import DAG\n"
        f"with DAG('timeout_{deferrable}') as dag:\n"
        f"    ModelLiveSensor(task_id='wait', config={str(rig.config)!r}, revision=7, timeout=0.2,\n"
        f"        poke_interval=0.1, deferrable={deferrable})"
    )
    assert (run(source=source), run.tries) == ({"wait": "failed"}, {"wait": 1})
    output = capsys.readouterr().out
    assert "Revision 7 is in the ledger" in output
    assert "Traceback" not in output
