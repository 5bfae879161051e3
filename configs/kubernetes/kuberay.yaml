# kvbaton on Kubernetes, with KubeRay: a head pod for HTTP and the router, and two pods with one GPU each.
# Fill in the image, make the two secrets as docs/kubernetes.md says, and then:
#
#     kubectl apply -f configs/kubernetes/kuberay.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvbaton
data:
  # What is served. docs/configuration.md lists every key.
  config.yaml: |
    model: Qwen/Qwen3-1.7B
    device: cuda      # not auto, as the head is up before any GPU has joined
    workers: 2        # one for each GPU of the worker pods
    server:
      host: 0.0.0.0   # which needs KVBATON_API_KEY in the secret
      port: 8000
    state_dir: /home/kvbaton/state
    timeouts:
      start_s: 1800   # for the worker pods to get a node and pull the image
      drain_s: 30     # keep terminationGracePeriodSeconds 30 above it
---
# Jobs and uploaded files. It outlives the cluster.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvbaton-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvbaton
spec:
  selector: {ray.io/cluster: kvbaton, ray.io/node-type: head}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Whoever can use Ray's ports can run code, and KV crosses the network unencrypted. Only HTTP is open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvbaton
spec:
  podSelector:
    matchLabels: {ray.io/cluster: kvbaton}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: kvbaton}
    - ports:
        - {port: http}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kvbaton
  annotations:
    # KubeRay then leaves `command` alone, and puts its `ray start` in KUBERAY_GEN_RAY_START_CMD.
    ray.io/overwrite-container-cmd: "true"
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"                       # so no worker is placed here
      node-ip-address: $POD_IP
    # The head is ready only once it has workers, so they must be able to find it before.
    headService:
      spec: {clusterIP: None, publishNotReadyAddresses: true}
    template:
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        terminationGracePeriodSeconds: 60
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: &image registry.example.com/kvbaton:cuda   # fill in
            command: &command
              - tini
              - --
              - bash
              - -c
              - eval "exec python /opt/kvbaton/run_node.py /opt/kvbaton/config/config.yaml $KUBERAY_GEN_RAY_START_CMD"
            # KubeRay's init container, which waits for the head, is given `env` but not `envFrom`.
            env: &env
              - name: RAY_AUTH_MODE
                value: token
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: kvbaton-ray, key: token}
              - name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
            envFrom:
              - secretRef: {name: kvbaton}
            ports:
              - {name: http, containerPort: 8000}
              - {name: gcs-server, containerPort: 6379}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {memory: 8Gi}
            # An hour, for nodes, the image and the weights.
            startupProbe:
              httpGet: &health {path: /health, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 720
            readinessProbe:
              httpGet: *health
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 3
            # /health also fails while kvbaton replaces its last worker, for which requests wait up to 15 minutes.
            livenessProbe:
              httpGet: *health
              periodSeconds: 30
              timeoutSeconds: 10
              failureThreshold: 40
            securityContext: &confined
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: config, mountPath: /opt/kvbaton/config, readOnly: true}
              - {name: tmp, mountPath: /tmp}
              - {name: home, mountPath: /home/kvbaton}
              - {name: state, mountPath: /home/kvbaton/state}
        volumes:
          - {name: config, configMap: {name: kvbaton}}
          - {name: tmp, emptyDir: {}}
          - {name: home, emptyDir: {}}
          - {name: state, persistentVolumeClaim: {claimName: kvbaton-state}}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 0
      maxReplicas: 64
      rayStartParams:
        node-ip-address: $POD_IP
        node-manager-port: "6380"         # for the probes
      template:
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          terminationGracePeriodSeconds: 60
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: *image
              command: *command
              env: *env
              ports:
                - {name: raylet, containerPort: 6380}
              resources:
                requests: {cpu: "4", memory: 24Gi}
                limits: {memory: 24Gi, nvidia.com/gpu: "1"}
              # These pods serve no HTTP: the router watches their workers. Left out, the probes would be KubeRay's own,
              # which ask a dashboard that the image does not have.
              startupProbe:
                tcpSocket: &raylet {port: raylet}
                periodSeconds: 2
                failureThreshold: 150
              readinessProbe:
                tcpSocket: *raylet
              livenessProbe:
                tcpSocket: *raylet
                failureThreshold: 6
              securityContext: *confined
              volumeMounts:
                - {name: config, mountPath: /opt/kvbaton/config, readOnly: true}
                - {name: tmp, mountPath: /tmp}
                - {name: home, mountPath: /home/kvbaton}   # the weights are downloaded here
          volumes:
            - {name: config, configMap: {name: kvbaton}}
            - {name: tmp, emptyDir: {}}
            - {name: home, emptyDir: {}}
