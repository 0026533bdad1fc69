# kubectl apply -k deploy. See docs/deploying.md for the secret that this needs first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sam3 # also named in kubernetes/replicas.conf
resources:
  - kubernetes/server.yaml
  - kubernetes/balancer.yaml
  - kubernetes/autoscaler.yaml
images:
  - name: sam3-triton
    newName: registry.example.com/sam3-triton # where you pushed the image
    newTag: 0.1.0
configMapGenerator:
  - name: sam3-balancer
    files:
      - nginx/nginx.conf
      - kubernetes/grpc.conf
      - kubernetes/http.conf
      - kubernetes/replicas.conf
