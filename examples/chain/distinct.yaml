source: embeddings.yaml
output: distinct.h5
transform: steps.py:drop_flat
unique: embedding
checks:
  - min_rows: 10
