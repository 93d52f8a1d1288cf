site_name: banditflow
site_description: An Apache Airflow plugin that keeps a contextual bandit learning in production
strict: true
use_directory_urls: false  # so that the built site also opens from a folder
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: mkdocs
  color_mode: auto
  highlightjs: false  # it would be fetched from another host
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {use_pygments: false}
nav:
  - Start here: index.md
  - concepts.md
  - Tutorials:
      - first-experiment.md
      - forecast.md
      - shop.md
      - price-test.md
      - campaign.md
      - model-routing.md
  - How-to guides:
      - installing.md
      - serving.md
      - operating.md
      - monitoring.md
      - lift.md
      - history.md
      - rewards.md
      - catalogue.md
      - importing.md
      - warehouses.md
      - simulation.md
      - trials.md
      - platform.md
      - aws.md
      - clouds.md
      - erasure.md
      - retiring.md
      - migrating.md
  - Reference:
      - configuration.md
      - commands.md
      - airflow.md
      - logs.md
      - tables.md
      - features.md
      - formats.md
      - limits.md
  - Methods:
      - learners.md
      - gate.md
      - sampling.md
      - speed.md
      - architecture.md
