# Copy this to .github/workflows/. See docs/deployment.md.

name: GPU tests

on:
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "0 2 * * *"

permissions:
  contents: read

jobs:
  # The same launchers and ranks, on a hosted machine's CPU.
  emulated:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install pytest-ortrocm and what the suites import
        run: pip install -r requirements.txt
      - name: Run the suites
        run: pytest --rocm-emulate=4 -m "not nightly" --junitxml=results/junit.xml --rocm-report=results/report
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: emulated-report-${{ github.run_attempt }}
          path: results

  # Never for a pull request: a stranger's code would run on your machine.
  amd:
    if: github.event_name != 'pull_request'
    runs-on: [self-hosted, linux] # add your GPU runners' label
    timeout-minutes: 180
    env:
      IMAGE: ortrocm # built from pytest-ortrocm's Dockerfile
    steps:
      - uses: actions/checkout@v4
      - name: Run the suites
        timeout-minutes: 170
        run: |
          mkdir -p -m 1777 /tmp/ortrocm-locks
          exec docker run --rm --init --name "ortrocm-$GITHUB_RUN_ID" \
            --device /dev/kfd --device /dev/dri --security-opt seccomp=unconfined --shm-size 8G \
            --user "$(id -u):$(id -g)" --group-add "$(stat -c %g /dev/kfd)" --env HOME=/tmp --env USER=ci \
            --volume /tmp/ortrocm-locks:/tmp/ortrocm-locks --volume "$PWD:/project" --workdir /project \
            --env GITHUB_ACTIONS --env GITHUB_STEP_SUMMARY --volume "$GITHUB_STEP_SUMMARY:$GITHUB_STEP_SUMMARY" \
            "$IMAGE" pytest --rocm-strict --junitxml=results/junit.xml --rocm-report=results/report
      # After a time-out or a cancellation, pytest ends its ranks and still writes its reports.
      - name: Stop what still runs
        if: always()
        run: docker stop -t 60 "ortrocm-$GITHUB_RUN_ID" || true
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-report-${{ github.run_attempt }}
          path: results
