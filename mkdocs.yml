site_name: Undrift
site_dir: build/docs
strict: true
use_directory_urls: false # so that the site opens from the disk
hooks: [docs/site_hooks.py] # makes the paths below those of the repository

theme:
  name: readthedocs
  highlightjs: false # or each page would fetch a script
  navigation_depth: 3
extra_css: [docs/site.css]

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # read the source, and import nothing
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            preload_modules: [conf, strategies, task] # where `undrift` takes its names from
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - docs/tutorial.md
  - Train and predict:
      - docs/guides/own-data.md
      - docs/guides/describe.md
      - docs/guides/harmonize.md
      - docs/guides/predict.md
      - docs/guides/pretrained.md
      - docs/guides/forecasting.md
      - docs/guides/regression.md
      - docs/guides/survival.md
  - Find what works:
      - docs/guides/choose.md
      - docs/guides/validate.md
      - docs/guides/comparing.md
      - docs/guides/personalised.md
      - docs/guides/difficult-clients.md
      - docs/guides/engines.md
  - Work with real sites:
      - docs/guides/deployment.md
      - docs/guides/privacy.md
      - docs/guides/secure-aggregation.md
      - docs/guides/faults.md
  - Extend:
      - docs/guides/own-model.md
      - docs/guides/own-strategy.md
      - docs/guides/own-query.md
      - docs/guides/own-objective.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/settings.md
      - docs/reference/python-api.md
      - docs/reference/hooks.md
      - docs/reference/algorithms.md
      - docs/reference/parts.md
      - docs/reference/data.md
      - docs/reference/input-files.md
      - docs/reference/run-folder.md
      - docs/reference/choice.md
      - docs/reference/site.md
      - docs/reference/threat-model.md
      - docs/glossary.md
  - Measurements:
      - benchmarks/results.md
      - benchmarks/papers.md
      - benchmarks/speed.md
      - benchmarks/gpu.md
  - Develop:
      - docs/architecture.md
      - CHANGELOG.md
