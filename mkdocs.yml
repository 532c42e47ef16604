site_name: pdajax
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
extra_css: [style.css]
hooks: [docs/formulas.py]
exclude_docs: |
  *.py
  __pycache__/
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, pymdownx.snippets: {check_paths: true}]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
nav:
  - Getting started: index.md
  - Choosing the objective and the solver: solvers.md
  - Gallery: gallery.md
  - Solving:
      - Stating a problem: objectives.md
      - λ₁, λ₂ and the particles: tuning.md
      - Weighted particles: weights.md
      - Constraints: constraints.md
      - Differentiating the optimum: derivatives.md
      - Did the run work?: status.md
      - Certificates: certificates.md
      - Proofs: proofs.md
  - Two fields:
      - Optimal design:
          - A nonlinear model: design.md
          - Factors and run sheets: design_factors.md
          - Dose finding: design_doses.md
          - Population pharmacokinetics: design_populations.md
      - Empirical Bayes: empirical_bayes.md
  - How to:
      - Your own files: files.md
      - scikit-learn: estimators.md
      - optax and Flax: optax.md
      - Sweeps: sweeps.md
      - Checkpoints: checkpoints.md
      - Devices and machines: devices.md
      - A solver of your own: examples.md
  - Reference:
      - Glossary: glossary.md
      - The method: method.md
      - API: api.md
      - Config keys: config.md
      - Experiments: experiments.md
      - Benchmarks: benchmarks.md
      - Limits: limits.md
      - Contributing: contributing.md
