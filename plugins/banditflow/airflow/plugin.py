"""The plugin: a Learning tab on each DAG's page, and a list of experiments in the menu."""

from typing import Any

from airflow.plugins_manager import AirflowPlugin


class _Tab:
    """Loads on its first request: every Airflow process loads plugins, but only one serves them."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from banditflow.airflow.ui.tab import app

        await app({**scope, "airflow": scope["app"]}, receive, send)


class BanditflowPlugin(AirflowPlugin):
    """Registers the two pages, and the app that serves them."""

    name = "banditflow"
    fastapi_apps = [{"app": _Tab(), "url_prefix": "/banditflow", "name": "banditflow"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Learning",
            "href": "banditflow/dags/{DAG_ID}",
            "destination": "dag",
            "url_route": "learning",
        },
        {
            "name": "Bandits",
            "href": "banditflow/experiments",
            "destination": "nav",
            "url_route": "bandits",
            "nav_top_level": True,
        },
    ]
