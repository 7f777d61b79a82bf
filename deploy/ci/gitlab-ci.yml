# Keep the jobs that you need. The variable H5PRESS_URL is where pip finds h5press: a wheel or a git URL.
default:
  image: python:3.14
  before_script:
    - pip install "$H5PRESS_URL"

# Asks the team's Prefect server. It needs PREFECT_API_URL and PREFECT_API_AUTH_STRING as masked variables.
rebuild-on-server:
  script:
    - h5press trigger photos --expect-commit "$CI_COMMIT_SHA" --timeout 7200

# Packs on the runner. With the last pack from the cache, only what has changed is evaluated.
pack-on-runner:
  resource_group: photos
  cache:
    key: photos
    paths: [photos.h5]
  script:
    - h5press pack photos.yaml --keep 0 --json > summary.json
  artifacts:
    paths: [photos.h5, summary.json]

# Fails if the pack is stale. It needs no server, only a runner that sees the data and the pack.
is-current:
  script:
    - h5press status photos.yaml
