# A nightly run on a self-hosted pool of AMD GPU machines with Docker. See docs/deployment.md.

trigger: none
pr: none

schedules:
  - cron: "0 2 * * *"
    displayName: Nightly
    branches:
      include: [main]
    always: true

variables:
  image: ortrocm # built from pytest-ortrocm's Dockerfile

jobs:
  - job: gpu_tests
    pool: AMD-GPU # your pool's name
    timeoutInMinutes: 180
    workspace:
      clean: all
    steps:
      - checkout: self

      - bash: |
          set -euo pipefail
          mkdir -p -m 1777 /tmp/ortrocm-locks
          exec docker run --rm --init --name "ortrocm-$BUILD_BUILDID" \
            --device /dev/kfd --device /dev/dri --security-opt seccomp=unconfined --shm-size 8G \
            --user "$(id -u):$(id -g)" --group-add "$(stat -c %g /dev/kfd)" --env HOME=/tmp --env USER=ci \
            --volume /tmp/ortrocm-locks:/tmp/ortrocm-locks --volume "$PWD:/project" --workdir /project \
            --env TF_BUILD --env AGENT_TEMPDIRECTORY --volume "$AGENT_TEMPDIRECTORY:$AGENT_TEMPDIRECTORY" \
            "$IMAGE" pytest --rocm-strict --junitxml=results/junit.xml --rocm-report=results/report
        displayName: Run the suites
        timeoutInMinutes: 170

      # After a time-out or a cancellation, pytest ends its ranks and still writes its reports.
      - bash: docker stop -t 60 "ortrocm-$BUILD_BUILDID" || true
        displayName: Stop what still runs
        condition: always()

      - task: PublishTestResults@2
        condition: always()
        inputs:
          testResultsFormat: JUnit
          testResultsFiles: results/junit.xml
          failTaskOnMissingResultsFile: true

      - task: PublishPipelineArtifact@1
        condition: always()
        inputs:
          targetPath: results/report
          artifact: gpu-report-$(System.JobAttempt)
