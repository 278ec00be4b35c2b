package main

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
)

const (
	defaultMemberPort  = 7475
	maxMembersFileSize = 1 << 20
	maxMembers         = 1 << 18 // with repetitions; a range could otherwise fill the memory
	firstUserPort      = 1024
)

var (
	errTooManyMembers = fmt.Errorf("makes more than %d hosts", maxMembers)

	heading  = regexp.MustCompile(`^\[\s*[\w.-]+(?::(vars|children|hosts))?\s*\]\s*(?:[#;].*)?$`)
	ipv4Like = regexp.MustCompile(`^\[[0-9.]+\]`)
	lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")
)

// A membersFile reads a list of addresses, a host file of MPI or an inventory of Ansible.
type membersFile struct {
	slots bool // whether the number in HOST:N counts slots, as for MPICH

	inventory bool
	entries   []*memberEntry
	byHost    map[string]*memberEntry // of those without a port, which may be named again
	named     int
	// doubt is a remark on the first port that looks like a number of slots.
	doubt string
}

type memberEntry struct {
	line int
	host string
	port int
}

func (m *membersFile) read(path string) (map[int]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("read the members: %w", err)
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxMembersFileSize+1))
	if err != nil {
		return nil, fmt.Errorf("read the members: %w", err)
	}
	members, err := m.parse(content)
	if err != nil {
		return nil, fmt.Errorf("members file %s: %w", path, err)
	}
	return members, nil
}

// parse returns the addresses by rank.
func (m *membersFile) parse(content []byte) (map[int]string, error) {
	if len(content) > maxMembersFileSize {
		return nil, errors.New("it is over 1 MiB long; is it the right file?")
	}
	lines := strings.Split(lineEnds.Replace(decodeText(content)), "\n")
	for i, line := range lines {
		lines[i] = strings.TrimSpace(strings.Map(plainSpace, line))
	}
	m.inventory, m.byHost = slices.ContainsFunc(lines, isHeading), map[string]*memberEntry{}
	listsHosts := true
	for i, line := range lines {
		if isHeading(line) {
			kind := heading.FindStringSubmatch(line)[1]
			listsHosts = kind == "" || kind == "hosts"
		} else if listsHosts && line != "" && line[0] != '#' && line[0] != ';' {
			if err := m.addLine(i+1, line); err != nil {
				return nil, fmt.Errorf("line %d: %.80q %w", i+1, line, err)
			}
		}
	}
	return m.ranks()
}

func isHeading(line string) bool { return heading.MatchString(line) && !ipv4Like.MatchString(line) }

func (m *membersFile) addLine(number int, line string) error {
	names, address, err := parseHostLine(line)
	if err != nil {
		return err
	}
	m.named += len(names)
	if m.named > maxMembers {
		return errTooManyMembers
	}
	for _, name := range names {
		entry, err := m.entryFor(number, name)
		if err == nil && address != "" {
			entry.host, _, err = splitMemberAddr(address)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// entryFor returns a new entry, or the earlier one of a host that is named once for each of its slots or groups.
func (m *membersFile) entryFor(line int, name string) (*memberEntry, error) {
	host, port, err := splitMemberAddr(name)
	switch {
	case err != nil:
		return nil, err
	case m.slots || m.inventory: // in which the port is that of SSH
		port = 0
	case port != 0 && port < firstUserPort && m.doubt == "":
		m.doubt = fmt.Sprintf("line %d: the %d in %q is taken for a port; if it counts slots, add --slots", line, port, name)
	}
	if earlier := m.byHost[host]; earlier != nil && port == 0 {
		return earlier, nil
	}
	entry := &memberEntry{line, host, cmp.Or(port, defaultMemberPort)}
	m.entries = append(m.entries, entry)
	if port == 0 {
		m.byHost[host] = entry
	}
	return entry, nil
}

func (m *membersFile) ranks() (map[int]string, error) {
	if len(m.entries) == 0 {
		return nil, errors.New("it has no address; write one a line, as HOST or HOST:PORT")
	}
	members, lineOf := map[int]string{}, map[string]int{}
	for rank, entry := range m.entries {
		addr := net.JoinHostPort(entry.host, strconv.Itoa(entry.port))
		if earlier, taken := lineOf[addr]; taken {
			remedy := "give members on one host a port each"
			if m.inventory {
				remedy = "keep one name for each host"
			}
			return nil, fmt.Errorf("lines %d and %d both have %s; %s", earlier, entry.line, addr, remedy)
		}
		members[rank], lineOf[addr] = addr, entry.line
	}
	return members, nil
}

// plainSpace turns what cannot be seen into a space: also byte-order marks, zero-width spaces and DOS's end of file.
func plainSpace(r rune) rune {
	if unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) || r == '\x1a' {
		return ' '
	}
	return r
}

// decodeText also reads UTF-16 with a byte-order mark, which is what Windows PowerShell writes.
func decodeText(b []byte) string {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(b, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(b, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	default:
		return string(b)
	}
	units := make([]uint16, len(b)/2)
	for i := range units {
		units[i] = order.Uint16(b[2*i:])
	}
	return string(utf16.Decode(units))
}
