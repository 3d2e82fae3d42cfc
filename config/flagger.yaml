# Hooks to merge into a Flagger Canary. It is promoted only on a pass, rolled back on a fail, and waits otherwise.
# Put in your own address and experiment, with a new experiment for each release.
# Flagger sends no headers, so the key goes in `metadata`: `quantab key create flagger --scope read`.
spec:
  analysis:
    webhooks:
      # Not `rollout`, where each undecided answer would count towards a rollback.
      - name: quantab is safe
        type: confirm-promotion
        url: http://quantab:8000/v1/experiments/edge-cache/gate?expect=pass
        timeout: 60s
        metadata: {key: READ_KEY}
      # Flagger rolls back when this hook succeeds.
      - name: quantab has failed
        type: rollback
        url: http://quantab:8000/v1/experiments/edge-cache/gate?expect=fail
        timeout: 60s
        metadata: {key: READ_KEY}
