# The first of three recipes. Put class folders in photos/, and run: h5press pack distinct.yaml
source: photos
output: photos.h5
max_size: 256
