# An analysis for Argo Rollouts 1.8 or later. It succeeds at the gate's first pass, and fails at its first fail.
# After two hours without either it is inconclusive, which pauses the rollout.
#
#   kubectl create secret generic quantab --from-literal=key="$(quantab key create argo --scope read)"
#
# Use it as a step of a Rollout, with a new experiment for each release:
#
#   - analysis:
#       templates: [{templateName: quantab-gate}]
#       args: [{name: experiment, value: edge-cache}]
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: quantab-gate
spec:
  args:
    - name: experiment
    - name: url
      value: http://quantab:8000
    - name: key
      valueFrom:
        secretKeyRef: {name: quantab, key: key}
  metrics:
    - name: guardrails
      interval: 1m
      # With only one of the conditions, "undecided" would count as the other.
      successCondition: result == "pass"
      failureCondition: result == "fail"
      consecutiveSuccessLimit: 1
      failureLimit: 0
      count: 120
      # Keep it below `count`: an analysis that reaches its count within the limits can be a success.
      inconclusiveLimit: 119
      provider:
        web:
          url: "{{args.url}}/v1/experiments/{{args.experiment}}/gate"
          headers:
            - {key: Authorization, value: "Bearer {{args.key}}"}
          timeoutSeconds: 60
          jsonPath: "{$.decision}"
