package launcher

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
)

// These errors continue a sentence whose subject is the list.
var (
	errTooManyHosts = fmt.Errorf("makes more than %d hosts", MaxSize)
	errNoHostList   = errors.New("is not a list of hosts such as node[01-04,7],login")
)

// ExpandHostList returns the hosts of a list as Slurm writes it, such as node[01-04,7],rack[1-2]-n[1-3], in order.
// The text of an error continues a sentence whose subject is the list.
func ExpandHostList(list string) (hosts []string, err error) {
	depth := 0
	separates := func(r rune) bool {
		switch r {
		case '[':
			depth++
		case ']':
			depth--
		}
		return depth == 0 && (r == ',' || unicode.IsSpace(r))
	}
	start := 0
	for i, r := range list + "," {
		if !separates(r) {
			continue
		}
		if pattern := strings.TrimSpace(list[start:i]); pattern != "" {
			hosts, err = appendHosts(hosts, pattern)
			if err != nil {
				return nil, err
			}
		}
		start = min(i+len(string(r)), len(list))
	}
	if depth != 0 || len(hosts) == 0 {
		return nil, errNoHostList
	}
	return hosts, nil
}

// appendHosts expands the brackets of one name from left to right, so the last bracket's number changes fastest.
func appendHosts(hosts []string, pattern string) ([]string, error) {
	names := []string{""}
	for pattern != "" {
		literal, rest, bracketed := strings.Cut(pattern, "[")
		numbers := []string{""}
		if bracketed {
			var (
				ranges string
				err    error
			)
			ranges, rest, _ = strings.Cut(rest, "]")
			numbers, err = expandNumbers(ranges)
			if err != nil {
				return nil, err
			}
		}
		if len(numbers) > (MaxSize-len(hosts))/len(names) {
			return nil, errTooManyHosts
		}
		longer := make([]string, 0, len(names)*len(numbers))
		for _, name := range names {
			for _, number := range numbers {
				host := name + literal + number
				if !isHostName(host) {
					return nil, errNoHostList
				}
				longer = append(longer, host)
			}
		}
		names, pattern = longer, rest
	}
	return append(hosts, names...), nil
}

// expandNumbers expands 01-04,7. A range's numbers are as wide as its first.
func expandNumbers(ranges string) (numbers []string, err error) {
	for text := range strings.SplitSeq(ranges, ",") {
		from, to, isRange := strings.Cut(strings.TrimSpace(text), "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 63)
		last, lastErr := strconv.ParseUint(to, 10, 63)
		switch {
		case firstErr != nil || lastErr != nil || len(from) > maxHost:
			return nil, errNoHostList
		case first > last:
			return nil, errors.New("has a range that ends before it starts")
		case last-first >= uint64(MaxSize-len(numbers)):
			return nil, errTooManyHosts
		}
		for n := first; n <= last; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(from), n))
		}
	}
	return numbers, nil
}
