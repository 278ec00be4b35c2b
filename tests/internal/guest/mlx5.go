package guest

import (
	"fmt"

	"github.com/pureverbs/pureverbs/tests/internal/connectx"
)

// mlx5Setup installs the command mlx5-up and runs it. Tests that unload the
// driver or kill the device run it again to get the ports back. Without a grace
// period the kernel recovers from any number of fatal errors.
//
// The MTU leaves room for RoCE's largest payload, 4096 bytes. An Ethernet interface
// carries no frames, so each is told its neighbour's MAC address. IPoIB does carry
// ARP: a card must take a request from another of this host, and answer only for itself.
// IPv6 would reach the other card's address through lo, but for rules ahead of the local table.
func mlx5Setup(options connectx.Options) string {
	return `
cat >/usr/sbin/mlx5-up <<'SCRIPT'
#!/bin/sh
set -e
` + awaitFunction + fmt.Sprintf("\ncards=%d infiniband=%t", options.CardCount(), options.InfiniBand != nil) + `
[ -d /sys/module/mlx5_ib ] || modprobe mlx5_ib
active() { read -r state <$port/state && [ "$state" = "4: ACTIVE" ]; }
has_gids() { [ "$(cat $port/gids/[0-9] | grep -c -e ":ffff:0a4e:000$host$" -e ^fd78: -e "^fe80:.*:000$host$")" = 6 ]; }
if [ $cards = 2 ]; then
	echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
	echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
fi
host=0
while [ $host -lt $cards ]; do
	port=/sys/class/infiniband/mlx5_$host/ports/1 link=eth$host
	host=$((host + 1))
	await test -d $port
	device=$(readlink -f $port/../../device)
	devlink health set pci/${device##*/} reporter fw_fatal grace_period 0
	if ! $infiniband; then
		echo 1 >/proc/sys/net/ipv6/conf/$link/keep_addr_on_down
		other=$((3 - host))
		{
			echo link set $link mtu 4200 up
			echo address replace 10.78.0.$host/24 dev $link
			echo address replace fd78::$host/64 dev $link nodad
			[ $cards = 1 ] || for address in 10.78.0. fd78:: fe80::ff:fe00:; do
				echo neighbour replace $address$other lladdr 02:00:00:00:00:0$other dev $link
			done
		} | ip -batch -
		[ $cards = 1 ] || ip -6 route replace fd78::$other dev $link table 78
		await has_gids
	fi
	await active
done
SCRIPT
chmod +x /usr/sbin/mlx5-up
mlx5-up
if [ -d /sys/class/net/eth1 ]; then
	ip -6 -batch - <<RULES
rule add pref 1 oif eth0 to fd78::2 table 78
rule add pref 1 oif eth1 to fd78::1 table 78
rule add pref 2 table local
rule del pref 0
RULES
fi
`
}

func startMLX5(c Config) (*machine, error) {
	options := c.Model
	options.Lockstep = options.Lockstep || c.CountInstructions
	model, err := connectx.Start(options)
	if err != nil {
		return nil, err
	}
	var devices, addrs []string
	for i := range options.CardCount() {
		devices = append(devices, fmt.Sprint("mlx5_", i))
		if options.InfiniBand == nil {
			addrs = append(addrs, fmt.Sprint("10.78.0.", 1+i))
		}
	}
	m := modelMachine(c, model)
	m.modules, m.setup, m.devices, m.addrs = []string{"mlx5_ib"}, mlx5Setup(options), devices, addrs
	return m, nil
}
