package connectx

// An objectKind is a space of object numbers.
type objectKind int

const (
	kindPD objectKind = iota
	kindUAR
	kindEQ
	kindCQ
	kindMkey
	kindQP  // and Ethernet send queues, which share their doorbells
	kindSRQ // and XRC SRQs, which the kernel keeps in the same table
	kindCounterSet
	kindOther // objects of the network interface, which are nothing but a number
	objectKinds
)

// numberRanges holds the first number of each kind, and the one after its last.
var numberRanges = [objectKinds]struct{ first, end uint64 }{
	kindPD:         {1, 1 << logMaxObjects},
	kindUAR:        {firstUAR, barSize / pageSize},
	kindEQ:         {1, 1 << 8},
	kindCQ:         {1, 1 << logMaxObjects},
	kindMkey:       {endOfList>>8 + 1, 1 << logMaxMkeys},
	kindQP:         {0x100, 1 << logMaxObjects},
	kindSRQ:        {1, 1 << logMaxObjects},
	kindCounterSet: {1, 1 << 8},
	kindOther:      {1, 1 << 24},
}

// A numberSpace hands out numbers in rotation, so that a stale one stays invalid for long.
type numberSpace struct {
	used map[uint64]bool
	next uint64 // relative to the first
}

// allocate returns a new number, and puts it in the command's output.
func (d *device) allocate(kind objectKind, c *command) (uint64, status) {
	s, r := &d.numbers[kind], numberRanges[kind]
	if kind == kindQP || kind == kindMkey {
		// Each card has a share of these, so that one used on the wrong card never works by chance.
		share := r.end / uint64(len(d.cards))
		r.first, r.end = r.first+uint64(d.index)*share, uint64(d.index+1)*share
	}
	if s.used == nil {
		s.used = map[uint64]bool{}
	}
	if uint64(len(s.used)) == r.end-r.first {
		return 0, statusOverLimit
	}
	for {
		n := r.first + s.next
		s.next = (s.next + 1) % (r.end - r.first)
		if !s.used[n] {
			s.used[n] = true
			objectNumber.Set(c.out, n)
			return n, statusOK
		}
	}
}

func (d *device) release(kind objectKind, n uint64) status {
	if !d.numbers[kind].used[n] {
		return statusBadResource
	}
	delete(d.numbers[kind].used, n)
	return statusOK
}

// install gives a new object a number and files it under that.
func install[T any](d *device, kind objectKind, table map[uint64]*T, object *T, c *command) (uint64, status) {
	n, result := d.allocate(kind, c)
	if result == statusOK {
		table[n] = object
	}
	return n, result
}

// remove undoes install for the object that a command names.
func remove[T any](d *device, kind objectKind, table map[uint64]*T, c *command) status {
	delete(table, c.object())
	return d.release(kind, c.object())
}
