package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/launcher"
)

const (
	maxHostLength = 300 // a name, or an address with a zone, and a port
	maxRanges     = 6   // in one host

	// setting is a KEY=VALUE after a host, as in the files of MPI and Ansible.
	setting = `\s+([\w.-]+)\s*=\s*("[^"]*"|'[^']*'|[^\s#]*)`
)

var (
	hostName = regexp.MustCompile(`^[a-z0-9_][a-z0-9_-]*(\.[a-z0-9_][a-z0-9_-]*)*\.?$`)
	// numericHost matches what is meant for an IPv4 address, since no name ends in a number.
	numericHost = regexp.MustCompile(`(^|\.)[0-9]+\.?$`)

	hostLine     = regexp.MustCompile(`^(?:[\w.-]+@)?([^\s#,;=]+)((?:` + setting + `)*)\s*(?:#.*)?$`)
	hostSetting  = regexp.MustCompile(setting)
	ansibleRange = regexp.MustCompile(`\[(?:([0-9]{1,9}):([0-9]{1,9})|([a-z]):([a-z]))(?::([1-9][0-9]{0,8}))?\]`)
	slurmRange   = regexp.MustCompile(`^[^\s#]+\[[0-9][0-9,-]*\]`)
)

// parseHostLine returns the hosts of a line, and the address that Ansible would reach them at if it has one.
func parseHostLine(line string) (hosts []string, address string, err error) {
	match := hostLine.FindStringSubmatch(line)
	switch {
	case slurmRange.MatchString(line):
		list, _, _ := strings.Cut(line, "#")
		hosts, err = launcher.ExpandHostList(list)
		return hosts, "", err
	case line == "---" || line == "all:":
		return nil, "", errors.New("looks like YAML; give an INI inventory of Ansible, or one host a line")
	case match == nil:
		return nil, "", errors.New("is more than an address and KEY=VALUE settings; write one a line, and start a comment with #")
	case len(match[1]) > maxHostLength || strings.Count(match[1], "[") > maxRanges:
		return nil, "", errors.New("is too long for an address")
	}
	for _, pair := range hostSetting.FindAllStringSubmatch(match[2], -1) {
		if pair[1] == "ansible_host" || pair[1] == "ansible_ssh_host" {
			address = strings.Trim(pair[2], `"'`)
		}
	}
	hosts, err = expandRanges(nil, match[1])
	return hosts, address, err
}

// expandRanges appends the hosts that Ansible's node[01:04], node[1:7:2] or db-[a:c] stands for.
func expandRanges(hosts []string, pattern string) ([]string, error) {
	at := ansibleRange.FindStringIndex(pattern)
	if len(hosts) == maxMembers {
		return nil, errTooManyMembers
	} else if at == nil {
		return append(hosts, pattern), nil
	}
	bounds := ansibleRange.FindStringSubmatch(pattern)
	first, _ := strconv.Atoi(bounds[1]) // the pattern admits only numbers that fit
	last, _ := strconv.Atoi(bounds[2])
	stride, _ := strconv.Atoi(bounds[5])
	spell := func(n int) string { return fmt.Sprintf("%0*d", len(bounds[1]), n) }
	if bounds[3] != "" {
		first, last, spell = int(bounds[3][0]), int(bounds[4][0]), func(n int) string { return string(rune(n)) }
	}
	if first > last {
		return nil, errors.New("has a range that ends before it starts")
	}
	var err error
	for n := first; n <= last && err == nil; n += max(stride, 1) {
		hosts, err = expandRanges(hosts, pattern[:at[0]]+spell(n)+pattern[at[1]:])
	}
	return hosts, err
}

// splitMemberAddr returns the one spelling of a host, so that a repeated one shows, and the number after it or 0.
func splitMemberAddr(text string) (host string, number int, err error) {
	host, digits, err := net.SplitHostPort(text)
	numbered := err == nil
	if !numbered {
		host = text
		if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
			host = host[1 : len(host)-1]
		}
	}
	if ip, err := netip.ParseAddr(host); err == nil && !ip.IsUnspecified() && !strings.ContainsAny(ip.Zone(), "[]") {
		host = ip.Unmap().String()
	} else {
		host = strings.ToLower(host)
		if !hostName.MatchString(host) || numericHost.MatchString(host) {
			return "", 0, errors.New("is not an address such as node1, node1:7000, 10.0.0.1:7000 or [fd00::1]:7000")
		}
	}
	port, err := strconv.ParseUint(digits, 10, 16)
	if numbered && (err != nil || port == 0) {
		return "", 0, errors.New("does not end in a port from 1 to 65535")
	}
	return host, int(port), nil
}
