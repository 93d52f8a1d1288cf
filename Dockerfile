# Two images. Build both from one commit: a job refuses a spec that it reads otherwise than Airflow wrote it.
#   docker build --target airflow .   Airflow with the plugin, the DAG file and your experiments
#   docker build --target runtime .   SageMaker's `train` and `serve`, without Airflow
# Both take their libraries' versions from constraints.txt, and your own learners from include/learners.
ARG AIRFLOW_IMAGE=apache/airflow:3.3.2-python3.11
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${AIRFLOW_IMAGE} AS airflow
USER root
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
USER airflow
COPY --chown=airflow:0 README.md pyproject.toml constraints.txt include/learners/requirements.txt /tmp/source/
COPY --chown=airflow:0 plugins /tmp/source/plugins
# Airflow and its providers stay as the base image has them.
RUN sed -i '/^apache-airflow/d' /tmp/source/constraints.txt \
    && pip install --no-cache-dir -c /tmp/source/constraints.txt -r /tmp/source/requirements.txt \
        "apache-airflow==${AIRFLOW_VERSION}" /tmp/source \
    && rm -r /tmp/source
COPY --chown=airflow:0 dags /opt/airflow/dags
COPY --chown=airflow:0 include /opt/airflow/include
ENV PYTHONPATH=/opt/airflow

FROM ${PYTHON_IMAGE} AS runtime
# LightGBM needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY constraints.txt include/learners/requirements.txt /tmp/source/
COPY slim /tmp/source/slim
COPY plugins /tmp/source/plugins
RUN python3 -m venv /opt/banditflow \
    && /opt/banditflow/bin/pip install --no-cache-dir -c /tmp/source/constraints.txt -r /tmp/source/requirements.txt \
        '/tmp/source/slim[serve]' \
    && rm -r /tmp/source
COPY include/learners /opt/project/include/learners
# SageMaker runs a container as root, and calls it on port 8080 from outside. It checks who calls, so the entry point
# asks for no token. To serve anywhere else, run `banditflow serve` instead: see docs/installing.md.
ENV PATH=/opt/banditflow/bin:$PATH PYTHONPATH=/opt/project PYTHONUNBUFFERED=1 BANDITFLOW_HOST=0.0.0.0
EXPOSE 8080
ENTRYPOINT ["/opt/banditflow/bin/python", "-m", "banditflow.cli.container"]
