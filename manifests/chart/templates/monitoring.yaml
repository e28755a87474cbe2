{{- /* An upgrade with --reuse-values can lack these values. */}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- if $monitoring.operator }}
{{- $scrape := .Files.Get "monitoring/scrape.yaml" | replace "source_labels" "sourceLabels" | replace "target_label" "targetLabel" | fromYaml }}
# A PodMonitor would scrape the pods' own addresses, where the metrics are not served.
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: meshd
  namespace: meshd-system
  labels: {{ include "meshd.strings" $monitoring.labels }}
spec:
  jobName: meshd
  kubernetesSDConfigs:
    - role: Node
  relabelings:
    {{- (first $scrape.scrape_configs).relabel_configs | toYaml | nindent 4 }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: meshd
  namespace: meshd-system
  labels: {{ include "meshd.strings" $monitoring.labels }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: meshd-dashboard
  namespace: meshd-system
  labels: { grafana_dashboard: "1" }
data:
  meshd.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
