"""Past days of the campaign, each with a run of both DAGs."""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from importlib.resources import files

from banditflow.config.experiment import Experiment, last_closed_window, windows_of
from banditflow.demo.campaign.customers import Customers
from banditflow.demo.home import Home, write
from banditflow.demo.runs import airflow_runs, forget_earlier_demo, latest_outcome
from banditflow.demo.simulation import WindowOutcome
from banditflow.store.store import Store
from banditflow.times import MILLISECOND, now


def replay(home: Home, days: int) -> Iterator[WindowOutcome]:
    home.empty()
    home.furnish(files(__package__).joinpath("campaign.yaml").read_text(encoding="utf-8"))
    write(home.dag_file, files(__package__).joinpath("campaign.py").read_text(encoding="utf-8"))
    experiment, database = Experiment.load(home.config), home.folder / "include" / "warehouse.db"
    store, customers = Store(experiment), Customers(database)
    forget_earlier_demo(store)
    windows = [last_closed_window(experiment, now())]
    while len(windows) < days:
        windows.insert(0, windows_of(experiment).around(windows[0].start - MILLISECOND))
    connection = {"AIRFLOW_CONN_WAREHOUSE": json.dumps({"conn_type": "sqlite", "host": str(database)})}
    with airflow_runs(home, connection) as run:

        def send(morning: datetime) -> tuple[float, float]:
            run("campaign_send", morning, clock=morning + timedelta(seconds=1))
            return customers.answer(morning)

        answers = [send(windows[0].start)]
        for window in windows:
            # The next morning's e-mail goes out before this window's wait is over.
            if window != windows[-1]:
                answers.append(send(window.end))
            margin, coupons = answers.pop(0)
            run("campaign", window.end, clock=window.end + experiment.rewards.delay)
            yield latest_outcome(store, margin, f"{coupons:.1%} got a coupon. ")
