package connectx

import (
	"cmp"
	"errors"
	"fmt"
	"log"
	"strconv"
	"strings"
)

// Options choose a variant of the device. The zero value is one card with an Ethernet port.
type Options struct {
	// Cards is the number of cards, 1 or 2. They are alike, and on one switch.
	Cards int
	// InfiniBand, if set, makes each port an InfiniBand one on this subnet.
	InfiniBand *Subnet
	// UARs, if set, is how many UARs a card gives out, to the kernel and to programs together.
	UARs int
	// NoBlueFlame withdraws the capability, so that only plain doorbells are allowed.
	NoBlueFlame bool
	// NoDC withdraws the DC transport.
	NoDC bool
	// Delay starts with delayed execution on: a send request runs, and its
	// buffers are read, a millisecond after its doorbell.
	Delay bool
	// Lockstep holds the guest at a doorbell until the work is done, so that a
	// clock that counts instructions sees a device that takes no time.
	Lockstep bool
	// UAR4K claims that UARs are 4 KiB whatever the system's page size.
	UAR4K bool
	// DMABuf claims on-demand paging, for no transport: the driver registers a dma-buf only then.
	DMABuf bool
	// Trace, if set, receives every command, request and misuse report.
	Trace *log.Logger
}

// CardCount returns Cards, or its default.
func (o Options) CardCount() int { return cmp.Or(o.Cards, 1) }

func (o Options) check() error {
	const maxCards = 2
	switch {
	case o.Cards < 0 || o.Cards > maxCards:
		return fmt.Errorf("the ConnectX model has 1 or %d cards, not %d", maxCards, o.Cards)
	case o.UARs < 0:
		return fmt.Errorf("a card cannot have %d UARs", o.UARs)
	case o.InfiniBand != nil:
		return o.InfiniBand.check()
	}
	return nil
}

// A Subnet is how the subnet manager has set up an InfiniBand fabric.
type Subnet struct {
	// PKeys is the partition table of each port. The top bit of a key makes the port a full member.
	PKeys []uint16
	// GRHRequired drops packets without a global route header, as the port of a virtual function does.
	GRHRequired bool
	// ServiceLevel is in every path record, and in IPoIB's multicast groups.
	ServiceLevel uint8
}

const maxServiceLevel = 15

// ParseSubnet reads PKEY,...[,grh][,slN]. The keys are hexadecimal, with or without 0x.
func ParseSubnet(list string) (*Subnet, error) {
	s := new(Subnet)
	for word := range strings.SplitSeq(strings.ToLower(list), ",") {
		word = strings.TrimSpace(word)
		digits, isLevel := strings.CutPrefix(word, "sl")
		level, levelErr := strconv.ParseUint(digits, 10, 8)
		key, keyErr := strconv.ParseUint(strings.TrimPrefix(word, "0x"), 16, 16)
		switch {
		case word == "grh":
			s.GRHRequired = true
		case isLevel && levelErr == nil:
			s.ServiceLevel = uint8(level)
		case keyErr == nil:
			s.PKeys = append(s.PKeys, uint16(key))
		default:
			return nil, fmt.Errorf("%q is not a partition key such as ffff, the word grh, or a service level such as sl3", word)
		}
	}
	return s, s.check()
}

func (s *Subnet) check() error {
	if s.ServiceLevel > maxServiceLevel {
		return fmt.Errorf("service levels end at %d, so there is no sl%d", maxServiceLevel, s.ServiceLevel)
	}
	return checkPartitions(s.PKeys)
}

func checkPartitions(pkeys []uint16) error {
	switch {
	case len(pkeys) == 0:
		return errors.New("an InfiniBand port needs a partition key, such as ffff")
	case len(pkeys) > pkeyTableSize:
		return fmt.Errorf("the partition table holds %d keys, not %d", pkeyTableSize, len(pkeys))
	}
	return nil
}
