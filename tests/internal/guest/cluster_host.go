package guest

import (
	"fmt"
	"io"
	"strings"

	"github.com/pureverbs/pureverbs/internal/test/testbed/cluster"
)

// meetScript is the command "meet DEPTH LABEL": a shell's side of package cluster's protocol.
const meetScript = `#!/bin/sh
exec 3<>` + cluster.ControlPort + `
printf 'meet %s %s - %s\n' $$ "$1" "$2" >&3
while read -r id outcome text <&3; do
	[ "$id" = $$ ] || continue
	[ "$outcome" = refused ] || exit 0
	echo "$text" >&2
	break
done
exit 1
`

// clusterCommands are on the PATH of a cluster's hosts.
var clusterCommands = map[string]string{
	"meet":    meetScript,
	"barrier": fmt.Sprintf("#!/bin/sh\nexec meet %d \"the barrier ${1:?a barrier needs a name}\"\n", cluster.DepthCommand),
	"crash":   "#!/bin/sh\nsync\necho crash >" + cluster.ControlPort + "\nexec sleep infinity\n",
}

// clusterSetup is the same script for every host, which has its RANK from the
// kernel's command line. Names resolve from /etc/hosts alone, as no name server
// is in reach. The rails' MTU leaves room for RoCE's largest payload.
func clusterSetup(layout cluster.Layout) string {
	var script strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&script, format+"\n", args...) }
	line("export RANK SIZE=%d RAILS=%d", layout.Size, layout.Rails)
	line("printf %%s %s >/etc/hosts", shellWords(layout.HostsFile()))
	line("echo 'hosts: files' >/etc/nsswitch.conf")
	line("for flag in /proc/sys/net/ipv6/conf/eth*/accept_dad; do echo 0 >$flag; done")
	line("case $RANK in")
	for rank := range layout.Size {
		line("%d) echo %s >/proc/sys/kernel/hostname; ip -batch - <<LINKS", rank, layout.Name(rank))
		line("link set eth0 name mgmt up\naddress add %s/24 dev mgmt", layout.Addr(rank))
		for rail := range layout.Rails {
			line("link set eth%d name rail%d mtu 4200 up", 1+rail, rail)
			line("address add %s/24 dev rail%d", layout.RailAddr(rank, rail), rail)
		}
		line("LINKS\n;;")
	}
	line("esac")
	line(rxeReadyFunction)
	for rail := range layout.Rails {
		line("await grep -q '^fe80.* 80 *rail%d' /proc/net/if_inet6", rail)
		line("rdma link add rxe%d type rxe netdev rail%[1]d", rail)
		line("await port_ready rxe%d", rail)
	}
	line("control_exists() { set -- /dev/vport*p2; [ -e $1 ] && ln -s $1 %s; }", cluster.ControlPort)
	line("await control_exists")
	line("meet %d 'the start'", cluster.DepthCommand)
	return script.String()
}

// clusterMachine is what all hosts have in common. The rails do not reach each
// other, so tests of a single host get only the first.
func clusterMachine(layout cluster.Layout) *machine {
	return &machine{
		modules: append([]string{"virtio_net"}, rxeModules...),
		setup:   clusterSetup(layout),
		devices: []string{"rxe0"},
	}
}

// connect gives m a socket, and returns its descriptor in QEMU and our end of it.
func (m *machine) connect() (descriptor int, ours io.ReadWriteCloser, err error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return 0, nil, err
	}
	m.files = append(m.files, theirs)
	return firstFile + len(m.files) - 1, ours, nil
}

// addCard gives m the card of a rank on a network, and returns its cable.
func (m *machine) addCard(rank, network int) (io.ReadWriteCloser, error) {
	descriptor, cable, err := m.connect()
	// Bonding wants to know the speed.
	const card = "virtio-net-pci,netdev=net%d,romfile=,speed=10000,duplex=full,mac=52:54:00:00:%02[1]x:%02x"
	m.qemuArgs = append(m.qemuArgs,
		"-netdev", fmt.Sprintf("socket,id=net%d,fd=%d", network, descriptor),
		"-device", fmt.Sprintf(card, network, rank+1))
	return cable, err
}

// addControlPort gives m the serial port on which it talks to the coordinator.
func (m *machine) addControlPort() (io.ReadWriteCloser, error) {
	descriptor, port, err := m.connect()
	m.qemuArgs = append(m.qemuArgs,
		"-chardev", fmt.Sprintf("socket,id=control,fd=%d", descriptor),
		"-device", "virtserialport,chardev=control,nr=2")
	return port, err
}
