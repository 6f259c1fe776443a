{{- /* `helm template` has no cluster to ask, and there every lookup comes back empty. */}}
{{- if and .Values.requireKubeRay (not (.Capabilities.APIVersions.Has "ray.io/v1/RayCluster")) }}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- fail "KubeRay is not installed: this cluster has no ray.io/v1 RayCluster. Install the KubeRay operator first, or set requireKubeRay=false and jobs will wait for it." }}
{{- end }}
{{- end }}
