# Two pods that each roll a die. Start the driver on a node, and then:
#
#   devlet run examples/dice.py:Dice
#   kubectl apply -f examples/dice-pods.yaml
#   kubectl logs by-limit; kubectl logs by-claim

# Through the Device Plugin API: a wooden die, with the default parameters.
apiVersion: v1
kind: Pod
metadata:
  name: by-limit
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: roll
      image: busybox:1.37
      command:
        - sh
        - -ec
        - |
          byte=$(od -An -N1 -tu1 /dev/die)
          echo "$DIE has $DIE_SIDES sides and shows $((byte % DIE_SIDES + 1))"
          exec sleep 86400
      resources:
        limits:
          dice.example.com/wood: 1
---
# Through DRA: the red glass die, with 20 sides.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: glass.dice.example.com
spec:
  selectors:
    - cel:
        expression: device.driver == "dice.example.com" && device.attributes["dice.example.com"].resource == "glass"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: red-d20
spec:
  devices:
    requests:
      - name: die
        exactly:
          deviceClassName: glass.dice.example.com
          selectors:
            - cel:
                expression: device.attributes["dice.example.com"].color == "red"
    config:
      - opaque:
          driver: dice.example.com
          parameters:
            sides: 20
---
apiVersion: v1
kind: Pod
metadata:
  name: by-claim
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: die
      resourceClaimName: red-d20
  containers:
    - name: roll
      image: busybox:1.37
      command:
        - sh
        - -ec
        - |
          byte=$(od -An -N1 -tu1 /dev/die)
          echo "$DIE has $DIE_SIDES sides and shows $((byte % DIE_SIDES + 1))"
          exec sleep 86400
      resources:
        claims:
          - name: die
