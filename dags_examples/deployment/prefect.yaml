# Run `prefect deploy --all` in this folder, after set_up.py.
deployments:
  # A Trident worker sizes each run as it starts.
  - name: nightly
    entrypoint: report_flow.py:report
    schedules:
      - cron: "0 2 * * *"
    work_pool:
      name: sized
      job_variables:
        trident_config: main
        trident_input_parameter: rows
        memory_request: 2Gi # A guess, used until there is history.
        memory_limit: 4Gi

  # For a stock worker, the step writes today's sizes at each deploy.
  - name: stock
    entrypoint: report_flow.py:report
    build:
      - prefect_blocks.current_sizes:
          id: sizes
          deployment: report/stock
          work_pool: stock-kubernetes
          config: main
          input_parameter: rows
          job_variables:
            memory_request: 2Gi
            memory_limit: 4Gi
            cpu_request: "1"
    work_pool:
      name: stock-kubernetes
      job_variables:
        image: your-registry/report:1
        memory_request: "{{ sizes.memory_request }}"
        memory_limit: "{{ sizes.memory_limit }}"
        cpu_request: "{{ sizes.cpu_request }}"
        env: "{{ sizes.env }}"
