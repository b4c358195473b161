site_name: nbkit
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/hooks.py]
theme:
  name: material
  font: false  # they would come from a network
  features: [navigation.sections, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, {toc: {permalink: true}}]
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^(blocks|html|text|bundle|parts|runs_to_chart|log_line|panel)$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/run-a-script.md
      - guides/work-in-cells.md
      - guides/watch-a-run.md
      - guides/steer-a-run.md
      - guides/loss-spiked.md
      - guides/rank-died.md
      - guides/try-several-rates.md
      - guides/save-and-resume.md
      - guides/shard-a-model.md
      - guides/run-is-slow.md
      - guides/out-of-memory.md
      - guides/show-video.md
      - guides/repeat-a-result.md
      - guides/leave-it-running.md
      - guides/use-a-cluster.md
      - guides/hand-it-on.md
  - Reference:
      - reference/groups.md
      - reference/scope.md
      - reference/recovery.md
      - reference/snapshots.md
      - reference/steering.md
      - reference/experiments.md
      - reference/export.md
      - reference/metrics.md
      - reference/views.md
      - reference/memory.md
      - reference/summaries.md
      - reference/timing.md
      - reference/video.md
      - reference/fsdp.md
      - reference/parallelism.md
      - reference/weights.md
      - reference/checkpoints.md
      - reference/determinism.md
      - reference/clusters.md
      - reference/hosted.md
      - reference/toolbox.md
      - reference/coming-from-utils.md
      - reference/doctor.md
      - reference/troubleshooting.md
      - reference/benchmarks.md
  - API:
      - nbkit.group: reference/api/group.md
      - nbkit.monitor: reference/api/monitor.md
      - nbkit.training: reference/api/training.md
      - nbkit.distributed: reference/api/distributed.md
      - nbkit.media: reference/api/media.md
      - nbkit.runtime: reference/api/runtime.md
      - nbkit.tensors: reference/api/tensors.md
      - nbkit.storage: reference/api/storage.md
      - nbkit.errors: reference/api/errors.md
  - Internals:
      - internals/architecture.md
      - internals/testing.md
