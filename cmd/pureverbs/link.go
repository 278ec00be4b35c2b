package main

import (
	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/link"
)

func newLinkCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "link",
		Short: "Add or delete a Soft-RoCE (rxe) device",
		Long: "Add or delete a Soft-RoCE (rxe) device, which gives RDMA to any network interface.\n" +
			"Both need root or CAP_NET_ADMIN, and print nothing on success.\n\n" +
			"An interface can have one device, and cannot be a VLAN. del refuses a device that is in use and\n" +
			"names the processes, because the kernel would block until they close it.",
	}
	cmd.AddCommand(&cobra.Command{
		Use:     "add NAME NETDEV",
		Short:   "Add an rxe device called NAME on the network interface NETDEV",
		Example: "  sudo pureverbs link add rxe0 eth0",
		Args:    namedArgs("NAME", "NETDEV"),
		RunE:    func(_ *cobra.Command, args []string) error { return link.Add(args[0], args[1]) },

		ValidArgsFunction: completeLinkToAdd,
	}, &cobra.Command{
		Use:     "del NAME",
		Aliases: []string{"delete"},
		Short:   "Delete the rxe device called NAME, unless it is in use",
		Example: "  sudo pureverbs link del rxe0",
		Args:    namedArgs("NAME"),
		RunE:    func(_ *cobra.Command, args []string) error { return link.Delete(args[0]) },

		ValidArgsFunction: completeLinkToDelete,
	})
	return cmd
}
