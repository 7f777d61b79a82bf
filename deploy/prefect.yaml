# For a Prefect server of your own. With h5press installed here and on the worker:
#   prefect work-pool create h5press --type process
#   H5PRESS_RECIPE=/srv/recipes/photos.yaml prefect deploy --all
# H5PRESS_RECIPE is the recipe's path on the worker. Copy both entries for each further recipe.
name: h5press

# The flows come from the installed package, so there is no code to fetch.
pull: []

deployments:
  - name: photos
    entrypoint: h5press.flows.graphs.pack
    parameters:
      recipe:
        file: "{{ $H5PRESS_RECIPE }}"
    concurrency_limit: 1
    schedules:
      - cron: "0 3 * * *"
        timezone: UTC
    work_pool:
      name: h5press

  - name: photos
    entrypoint: h5press.flows.graphs.verify
    parameters:
      recipe:
        file: "{{ $H5PRESS_RECIPE }}"
    concurrency_limit: 1
    schedules:
      - cron: "0 5 * * 0"
        timezone: UTC
    work_pool:
      name: h5press
