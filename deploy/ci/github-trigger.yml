# Asks the team's Prefect server to rebuild a dataset, and fails if that run does not complete.
# The variable H5PRESS_URL is where pip finds h5press: a wheel or a git URL.
name: Rebuild the dataset
on:
  push:
    branches: [main]
permissions:
  contents: read
jobs:
  rebuild:
    runs-on: ubuntu-latest
    outputs:
      digest: ${{ steps.pack.outputs.digest }}
      changed: ${{ steps.pack.outputs.changed }}
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: pip install "$H5PRESS_URL"
        env:
          H5PRESS_URL: ${{ vars.H5PRESS_URL }}
      - id: pack
        # With exec, cancelling the job reaches h5press, which cancels the run.
        run: exec h5press trigger photos --expect-commit "$GITHUB_SHA" --timeout 7200
        env:
          PREFECT_API_URL: ${{ vars.PREFECT_API_URL }}
          PREFECT_API_AUTH_STRING: ${{ secrets.PREFECT_API_AUTH_STRING }}
