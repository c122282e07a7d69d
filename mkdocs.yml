site_name: Hedgerow
site_description: Byzantine-robust federated learning on Flower
site_dir: build/manual
# Plain file names, so that the manual opens from a folder as well as from a web server.
use_directory_urls: false
strict: true
exclude_docs: |
  hooks/
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
extra_css: [style/manual.css]

hooks: [docs/hooks/reference.py, docs/hooks/formulas.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_full_path: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }

markdown_extensions:
  - admonition
  - attr_list
  - def_list
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-experiment.md
      - tutorials/defence.md
      - tutorials/protect.md
      - tutorials/operating.md
      - tutorials/pictures.md
      - tutorials/backdoor.md
  - Defences and attacks:
      - threat-model.md
      - defences.md
      - rules.md
      - attacks.md
      - audit.md
      - backdoors.md
  - Experiments:
      - configuration.md
      - sweeps.md
      - datasets.md
      - reproduction.md
  - Your own work:
      - extending.md
      - models.md
      - tables.md
      - flower.md
  - Real federations:
      - deployment.md
      - edge.md
      - operating.md
      - security.md
      - privacy.md
  - Reference:
      - reference/python.md
      - reference/components.md
      - performance.md
      - architecture.md
