# Stage 2 of `lapo demo` with our extension: the model also learns to write the declaration itself.
extends: demo_stage2
method:
  self_declare: true
