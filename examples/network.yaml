# Extra network interfaces by claim: devlet run --config examples/network.yaml
drivers:
  - type: network
    name: net.example.com
    networks:
      storage:                  # a macvlan on eth1, for up to 64 claims on each node
        shares: 64
        allow: [address, mac]
        config:
          cniVersion: 1.0.0
          name: storage
          plugins:
            - type: macvlan
              master: eth1
              ipam: {type: host-local, ranges: [[{subnet: 192.0.2.0/24}]]}  # host-local needs a range for each node
    interfaces:
      fast:                     # the SR-IOV functions of ens1f0, each for one pod
        functionsOf: [ens1f0]
        ipam: {type: static}
        allow: [address]
