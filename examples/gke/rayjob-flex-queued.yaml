# paceline manifests llama3.1-8b-v7x output_dir=gs://my-bucket/runs --capacity flex-queued \
#   --image us-central1-docker.pkg.dev/my-project/paceline/paceline:1
apiVersion: v1
kind: ConfigMap
metadata:
  name: llama-8b-files
  labels:
    app.kubernetes.io/name: paceline
    app.kubernetes.io/instance: llama-8b
data:
  run.py: |
    import paceline
    paceline.main(default_recipe="paceline-recipe.yaml")
  paceline-recipe.yaml: |
    run_name: llama-8b
    output_dir: gs://my-bucket/runs
    steps: 200
    model:
      name: meta-llama/Llama-3.1-8B-Instruct
    data:
      train:
      - openai/gsm8k
      eval:
      - openai/gsm8k
      subset: main
      max_prompt_tokens: 256
    rl:
      prompts_per_step: 64
      max_lag: 1
    optimizer:
      warmup_steps: 10.0
    rollout:
      max_new_tokens: 768
    cluster:
      accelerator: tpu7x
      topology: 2x2x1
      scorers: 8
      wait_minutes: 60.0
    eval:
      every: 50
      prompts: 1319
    checkpoint:
      every: 0
      every_minutes: 10.0
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: llama-8b
  labels:
    app.kubernetes.io/name: paceline
    app.kubernetes.io/instance: llama-8b
    kueue.x-k8s.io/queue-name: tpu7x-2x2x1-flex-queued
  annotations:
    provreq.kueue.x-k8s.io/maxRunDurationSeconds: "604800"
spec:
  entrypoint: python run.py
  submissionMode: K8sJobMode
  submitterPodTemplate:
    metadata:
      labels:
        app.kubernetes.io/instance: llama-8b
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
    spec:
      restartPolicy: Never
      serviceAccountName: default
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: cloud.google.com/gke-spot
                operator: DoesNotExist
              - key: cloud.google.com/gke-preemptible
                operator: DoesNotExist
              - key: cloud.google.com/gke-flex-start
                operator: DoesNotExist
              - key: cloud.google.com/gke-queued
                operator: DoesNotExist
      containers:
      - name: submitter
        image: us-central1-docker.pkg.dev/my-project/paceline/paceline:1
        resources:
          requests:
            cpu: "500m"
            memory: "1Gi"
          limits:
            memory: "1Gi"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 0
  preRunningDeadlineSeconds: 5400
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      labels:
        paceline/accelerator: tpu7x
        paceline/topology: "2x2x1"
      rayStartParams:
        num-cpus: "0"
        object-store-memory: "1073741824"
      template:
        metadata:
          labels:
            app.kubernetes.io/instance: llama-8b
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        spec:
          restartPolicy: Never
          serviceAccountName: default
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                - matchExpressions:
                  - key: cloud.google.com/gke-spot
                    operator: DoesNotExist
                  - key: cloud.google.com/gke-preemptible
                    operator: DoesNotExist
                  - key: cloud.google.com/gke-flex-start
                    operator: DoesNotExist
                  - key: cloud.google.com/gke-queued
                    operator: DoesNotExist
          containers:
          - name: head
            image: us-central1-docker.pkg.dev/my-project/paceline/paceline:1
            workingDir: /job
            env:
            - name: PACELINE_OUTPUT_DIR
              value: gs://my-bucket/runs
            - name: RAY_USAGE_STATS_ENABLED
              value: "0"
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: hf-secret
                  optional: true
                  key: hf_api_token
            envFrom:
            - secretRef:
                name: hf-secret
                optional: true
            resources:
              requests:
                cpu: "2"
                memory: "8Gi"
              limits:
                memory: "8Gi"
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: files
              mountPath: /job
            - name: shm
              mountPath: /dev/shm
          volumes:
          - name: files
            configMap:
              name: llama-8b-files
              items:
              - key: run.py
                path: run.py
              - key: paceline-recipe.yaml
                path: paceline-recipe.yaml
          - name: shm
            emptyDir:
              medium: Memory
              sizeLimit: "2Gi"
    workerGroupSpecs:
    - groupName: learner
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      numOfHosts: 1
      labels:
        paceline/role: learner
        ray.io/accelerator-type: TPU-V7X
        ray.io/tpu-topology: "2x2x1"
      rayStartParams:
        object-store-memory: "33194786816"
      template:
        metadata:
          labels:
            app.kubernetes.io/instance: llama-8b
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        spec:
          restartPolicy: Never
          serviceAccountName: default
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu7x
            cloud.google.com/gke-tpu-topology: "2x2x1"
            cloud.google.com/gke-flex-start: 'true'
            cloud.google.com/gke-queued: 'true'
          tolerations:
          - key: google.com/tpu
            operator: Exists
            effect: NoSchedule
          - key: cloud.google.com/gke-flex-start
            operator: Exists
            effect: NoSchedule
          - key: cloud.google.com/gke-queued
            operator: Exists
            effect: NoSchedule
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                - matchExpressions:
                  - key: cloud.google.com/gke-spot
                    operator: DoesNotExist
                  - key: cloud.google.com/gke-preemptible
                    operator: DoesNotExist
          containers:
          - name: worker
            image: us-central1-docker.pkg.dev/my-project/paceline/paceline:1
            workingDir: /job
            env:
            - name: PACELINE_OUTPUT_DIR
              value: gs://my-bucket/runs
            - name: RAY_USAGE_STATS_ENABLED
              value: "0"
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: hf-secret
                  optional: true
                  key: hf_api_token
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: "290"
            envFrom:
            - secretRef:
                name: hf-secret
                optional: true
            resources:
              requests:
                cpu: "112"
                memory: "202Gi"
                ephemeral-storage: "24Gi"
                google.com/tpu: "4"
              limits:
                google.com/tpu: "4"
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - name: files
              mountPath: /job
            - name: shm
              mountPath: /dev/shm
          volumes:
          - name: files
            configMap:
              name: llama-8b-files
              items:
              - key: run.py
                path: run.py
              - key: paceline-recipe.yaml
                path: paceline-recipe.yaml
          - name: shm
            emptyDir:
              medium: Memory
              sizeLimit: "35Gi"
          terminationGracePeriodSeconds: 300
