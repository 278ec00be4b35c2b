package guest

// rxeSetup joins two Soft-RoCE devices by a veth pair. Both ends are in one
// namespace, so each has to accept packets from a local address. The MTU leaves
// room for RoCE's largest payload, 4096 bytes. IPv6 would deliver to the other
// end's address through lo, where rxe does not listen, so rules ahead of the
// local table keep packets that are bound to one end on the pair. Without
// permanent neighbors, the first connection to each address waits a second.
const rxeSetup = `
mac0=02:00:00:00:00:01 mac1=02:00:00:00:00:02
for flag in /proc/sys/net/ipv4/conf/*/accept_local; do echo 1 >$flag; done
ip -batch - <<LINKS
link add veth0 address $mac0 mtu 4200 type veth peer name veth1 address $mac1 mtu 4200
address add 10.77.0.1/24 dev veth0
address add 10.77.0.2/24 dev veth1
address add fd77::1/64 dev veth0 nodad
address add fd77::2/64 dev veth1 nodad
link set veth0 up
link set veth1 up
neighbor add 10.77.0.2 dev veth0 lladdr $mac1
neighbor add fd77::2 dev veth0 lladdr $mac1
neighbor add fe80::ff:fe00:2 dev veth0 lladdr $mac1
neighbor add 10.77.0.1 dev veth1 lladdr $mac0
neighbor add fd77::1 dev veth1 lladdr $mac0
neighbor add fe80::ff:fe00:1 dev veth1 lladdr $mac0
LINKS
ip -6 -batch - <<ROUTES
route add fd77::2 dev veth0 table 77
route add fd77::1 dev veth1 table 77
rule add pref 1 oif veth0 to fd77::2 table 77
rule add pref 1 oif veth1 to fd77::1 table 77
rule add pref 2 table local
rule del pref 0
ROUTES
link_local_ready() { [ "$(grep -c '^fe80.* 80 *veth' /proc/net/if_inet6)" = 2 ]; }
await link_local_ready
rdma -b - <<LINKS
link add rxe0 type rxe netdev veth0
link add rxe1 type rxe netdev veth1
LINKS
` + rxeReadyFunction + `
await port_ready rxe0
await port_ready rxe1
`

// rxeReadyFunction defines "port_ready DEVICE".
const rxeReadyFunction = `port_ready() { read -r state </sys/class/infiniband/$1/ports/1/state && [ "$state" = "4: ACTIVE" ]; }`

var rxeModules = []string{checksumModule, "rdma_rxe"}

func startRXE(Config) (*machine, error) { //nolint:unparam // the signature of every machine
	return &machine{
		modules: append([]string{"veth"}, rxeModules...),
		setup:   rxeSetup,
		devices: []string{"rxe0", "rxe1"},
		addrs:   []string{"10.77.0.1", "10.77.0.2"},
	}, nil
}
