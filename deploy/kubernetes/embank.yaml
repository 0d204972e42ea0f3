# Three nodes in the namespace "embank". Set the image, the sizes and the storage classes, then:
#
#   scripts/make-secrets secrets nodes.embank.svc '*.nodes.embank.svc' localhost
#   kubectl create namespace embank
#   kubectl -n embank create secret generic embank --from-file=secrets/node
#   kubectl apply -f deploy/kubernetes/embank.yaml
#
# Clients connect to nodes.embank.svc:7400.
# This has not run on Kubernetes. docs/deployment.md says what has been tested.
apiVersion: v1
kind: ConfigMap
metadata:
  name: embank
  namespace: embank
data:
  embank.toml: |
    [cluster]
    token_file = "token"
    read_token_file = "read-token"

    [tls]
    cert_file = "node.pem"
    key_file = "node.key"
    ca_file = "ca.pem"

    [[node]]
    name = "embank-0"
    listen = "0.0.0.0:7400"
    advertise = "embank-0.nodes.embank.svc:7400"
    peer = "0.0.0.0:7401"
    http = "0.0.0.0:7402"
    data_dir = "/var/lib/embank/data"

    [[node]]
    name = "embank-1"
    listen = "0.0.0.0:7400"
    advertise = "embank-1.nodes.embank.svc:7400"
    http = "0.0.0.0:7402"
    data_dir = "/var/lib/embank/data"

    [[node]]
    name = "embank-2"
    listen = "0.0.0.0:7400"
    advertise = "embank-2.nodes.embank.svc:7400"
    http = "0.0.0.0:7402"
    data_dir = "/var/lib/embank/data"

    [checkpoint]
    dir = "/srv/embank/checkpoints"
---
apiVersion: v1
kind: Service
metadata:
  name: nodes
  namespace: embank
spec:
  clusterIP: None
  # Nodes must find each other in order to become ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: embank
  ports:
    - {name: clients, port: 7400}
    - {name: peer, port: 7401}
    - {name: http, port: 7402}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
  namespace: embank
spec:
  # Every node writes here, so name a class of shared storage, such as NFS. The default one is
  # usually a disk that only one machine can mount. A claim that exists keeps its class and size:
  # to delete it may delete the checkpoints.
  storageClassName: shared
  accessModes: [ReadWriteMany]
  resources:
    requests:
      # Ten times what the tables of three nodes can take.
      storage: 400Gi
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: embank
  namespace: embank
spec:
  serviceName: nodes
  # As many as there are [[node]] entries. To change it, see Resizing in docs/cluster.md.
  replicas: 3
  # A new cluster serves only once all its nodes have met.
  podManagementPolicy: Parallel
  # The lead refuses a node with other settings, which would stall a rolling update.
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels:
      app.kubernetes.io/name: embank
  template:
    metadata:
      labels:
        app.kubernetes.io/name: embank
    spec:
      # A stop writes a checkpoint.
      terminationGracePeriodSeconds: 1800
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7400
        runAsGroup: 7400
        fsGroup: 7400
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: embank
      initContainers:
        # Most ReadWriteMany volumes ignore fsGroup, and start out writable by root alone. If this
        # may not change the folder, the node finds it usable as it is, or says that it is not.
        - name: share-checkpoints
          image: registry.example.com/embank:0.1.0
          command: [sh, -c, "chgrp 7400 /srv/embank && chmod g+rwxs /srv/embank || true"]
          securityContext:
            # A folder's owner needs no capability to give it to the owner's own group.
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          volumeMounts:
            - {name: checkpoints, mountPath: /srv/embank}
      containers:
        - name: embank
          # Build deploy/Dockerfile, and push it to a registry of yours.
          image: registry.example.com/embank:0.1.0
          args: [serve, /etc/embank/embank.toml, --node, $(POD_NAME), --log-format, json]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            # For `kubectl -n embank exec embank-0 -- embank status nodes.embank.svc:7400`.
            - {name: EMBANK_TOKEN_FILE, value: /etc/embank/token}
            - {name: EMBANK_CA_FILE, value: /etc/embank/ca.pem}
          ports:
            - {name: clients, containerPort: 7400}
            - {name: peer, containerPort: 7401}
            - {name: http, containerPort: 7402}
          # /healthz answers while the tables load, so a long start is not cut short.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # The node sizes its tables by the memory limit.
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: settings, mountPath: /etc/embank, readOnly: true}
            - {name: data, mountPath: /var/lib/embank}
            - {name: checkpoints, mountPath: /srv/embank}
      volumes:
        - name: settings
          projected:
            defaultMode: 288 # 0440
            sources:
              - configMap: {name: embank}
              - secret: {name: embank}
        - name: checkpoints
          persistentVolumeClaim:
            claimName: checkpoints
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            # The log can reach twice max_log_bytes, and a rollback sets it aside.
            storage: 20Gi
