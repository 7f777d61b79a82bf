# Packs on the runner. With the last pack from the cache, only what has changed is evaluated.
# The variable H5PRESS_URL is where pip finds h5press: a wheel or a git URL.
name: Pack the dataset
on:
  push:
    branches: [main]
permissions:
  contents: read
jobs:
  pack:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: pip install "$H5PRESS_URL"
        env:
          H5PRESS_URL: ${{ vars.H5PRESS_URL }}
      - uses: actions/cache@v4
        with:
          path: photos.h5
          key: photos-${{ github.sha }}
          restore-keys: photos-
      - id: pack
        run: h5press pack photos.yaml --keep 0
      - if: steps.pack.outputs.changed == 'true'
        uses: actions/upload-artifact@v4
        with:
          name: photos-${{ steps.pack.outputs.digest }}
          path: photos.h5
