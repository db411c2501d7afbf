{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "paceline.name" . }}
  labels:
    {{- include "paceline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "paceline.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Ray, RCCL and the plans use ports that are chosen at run time.
    - from:
        - podSelector:
            matchLabels:
              {{- include "paceline.selector" . | nindent 14 }}
    - from: {{ toJson .Values.networkPolicy.operator }}
      ports: [{port: dashboard}]
    - ports: [{port: http}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
