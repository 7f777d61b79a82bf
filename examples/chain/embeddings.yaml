source: photos.yaml
output: embeddings.h5
select: [image]  # so that a new label computes nothing
batch_transform: steps.py:Embed
num_workers: 0
checks: [no_nans]
