groups:
  - name: devlet
    rules:
      - alert: DevletNotReady
        expr: devlet_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.driver }} on {{ $labels.instance }} is not serving its devices"
          description: The agent's /readyz says what is missing.
      - alert: DevletDeviceOutOfService
        expr: devlet_devices{state="out-of-service"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A device of {{ $labels.driver }} on {{ $labels.instance }} cannot be released, or is quarantined"
          description: Run 'devlet status' for the reason, and 'devlet clear' once the device is fit.
      - alert: DevletDeviceWithheld
        expr: max_over_time(devlet_withheld_devices[2m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.driver }} on {{ $labels.instance }} keeps withholding devices ({{ $labels.cause }})"
          description: Run 'devlet status' for the reason.
      - alert: DevletDeviceFaulty
        expr: devlet_devices{state="faulty"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A device of {{ $labels.driver }} on {{ $labels.instance }} has a fault"
          description: The node's events and 'devlet status' give the reason.
      - alert: DevletCallsFailing
        expr: sum without (method, result) (increase(devlet_calls_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.driver }} on {{ $labels.instance }} keeps refusing the kubelet"
          description: Run 'devlet doctor --pod' for a pod that is stuck.
      - alert: DevletDiscoveryFailing
        expr: increase(devlet_hook_failures_total{hook="discover"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.driver }} on {{ $labels.instance }} serves an inventory that may be stale"
          description: The agent's log has the error.
      - alert: DevletConfigNotApplied
        expr: devlet_config_applied == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} runs on its last good config"
          description: Correct the file before the agent is next started. 'devlet status' gives the line.
