package main

import (
	"net"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/pureverbs/pureverbs/uverbs"
)

// isCompletionRequest reports whether a script from `pureverbs completion` asks what may be typed next.
func isCompletionRequest(args []string) bool {
	return len(args) > 0 && (args[0] == cobra.ShellCompRequestCmd || args[0] == cobra.ShellCompNoDescRequestCmd)
}

// addCompletions has the shell offer devices wherever one is wanted, and files only where the help names a path.
// Cobra keeps a flag's function for the life of the process, so only a request for completion installs them.
func addCompletions(cmd *cobra.Command) {
	for _, child := range cmd.Commands() {
		addCompletions(child)
	}
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		placeholder, _ := pflag.UnquoteUsage(flag)
		complete := cobra.NoFileCompletions
		switch {
		case flag.Name == "device" || slices.Contains(flag.Annotations[spellingOf], "device"):
			complete = completeDevices(flag.Value.Type() == "stringSlice")
		case namesPath(placeholder):
			return
		}
		_ = cmd.RegisterFlagCompletionFunc(flag.Name, complete) // it fails only for a flag that has its own
	})
	if cmd.ValidArgsFunction == nil && !namesPath(cmd.Use) {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
}

func namesPath(usage string) bool {
	return slices.ContainsFunc([]string{"FILE", "PATH", "DIR"}, func(word string) bool { return strings.Contains(usage, word) })
}

// completeDevices completes a device, or the last of a list of them. It offers
// the devices' network interfaces once what was typed cannot be a device.
func completeDevices(list bool) cobra.CompletionFunc {
	return func(_ *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		devices, _ := uverbs.Devices() // an error would garble the command line
		return deviceChoices(devices, typed, list), cobra.ShellCompDirectiveNoFileComp
	}
}

func deviceChoices(devices []uverbs.DeviceInfo, typed string, list bool) []cobra.Completion {
	var earlier string
	if list {
		earlier = typed[:strings.LastIndex(typed, ",")+1]
	}
	var byName, byInterface []cobra.Completion
	for _, device := range devices {
		listed := func(name string) bool { return name != "" && (name == device.Name || name == device.Netdev) }
		if slices.ContainsFunc(strings.Split(earlier, ","), listed) {
			continue
		}
		byName = offer(byName, typed, earlier+device.Name, driverOnInterface(device.Driver, device.Netdev))
		if device.Netdev != "" {
			byInterface = offer(byInterface, typed, earlier+device.Netdev, "leads to "+device.Name)
		}
	}
	if byName == nil {
		return byInterface
	}
	return byName
}

// offer adds a choice if it starts with what was typed. It leaves out one that does not print,
// since the shell reads the choices as lines of fields between tabs, and shows them as they are.
func offer(choices []cobra.Completion, typed, choice, description string) []cobra.Completion {
	if !strings.HasPrefix(choice, typed) || printable(choice) != choice {
		return choices
	}
	if strings.Contains(choice, ",") { // cobra's script for bash drops such a choice if it has a description
		return append(choices, choice)
	}
	return append(choices, cobra.CompletionWithDesc(choice, printable(description)))
}

// completeLinkToDelete offers the Soft-RoCE devices.
func completeLinkToDelete(_ *cobra.Command, args []string, typed string) (choices []cobra.Completion, _ cobra.ShellCompDirective) {
	devices, _ := uverbs.Devices() // an error would garble the command line
	for _, device := range devices {
		if len(args) == 0 && device.Driver == "rxe" {
			choices = offer(choices, typed, device.Name, driverOnInterface(device.Driver, device.Netdev))
		}
	}
	return choices, cobra.ShellCompDirectiveNoFileComp
}

// completeLinkToAdd offers the network interfaces, once the new device has a name.
func completeLinkToAdd(_ *cobra.Command, args []string, typed string) (choices []cobra.Completion, _ cobra.ShellCompDirective) {
	interfaces, _ := net.Interfaces() // an error would garble the command line
	for _, nic := range interfaces {
		if len(args) == 1 {
			choices = offer(choices, typed, nic.Name, "network interface")
		}
	}
	return choices, cobra.ShellCompDirectiveNoFileComp
}
