package efa

// A verdict is the status of an admin command.
type verdict byte

const (
	done        verdict = 0
	exhausted   verdict = 1
	unsupported verdict = 3
	illegal     verdict = 5
	busy        verdict = 7
)

const commandBytes = 64

// objects is what a reset takes away.
type objects struct {
	answers ring
	uars    map[uint16]*struct{}
	pds     map[uint16]*struct{}
	ahs     map[uint16]*ah
	eqs     map[uint16]*eq
	cqs     map[uint16]*cq
	qps     map[uint16]*qp
	regions map[uint32]*region
	lastKey uint32
	stats   statistics
}

func newObjects() objects {
	return objects{
		uars: map[uint16]*struct{}{}, pds: map[uint16]*struct{}{}, ahs: map[uint16]*ah{}, eqs: map[uint16]*eq{},
		cqs: map[uint16]*cq{}, qps: map[uint16]*qp{}, regions: map[uint32]*region{},
	}
}

// insert gives an object the lowest free number. So 0 is used, and numbers come back at once.
func insert[T any](table map[uint16]*T, limit uint16, v *T) (uint16, verdict) {
	for n := range limit {
		if table[n] == nil {
			table[n] = v
			return n, done
		}
	}
	return 0, exhausted
}

func remove[K comparable, T any](table map[K]*T, n K) ([]byte, verdict) {
	if table[n] == nil {
		return nil, illegal
	}
	delete(table, n)
	return nil, done
}

func answerNumber(n uint16, status verdict) ([]byte, verdict) { return pack(n), status }

// A command gets its whole entry, and returns what follows the answer's header.
var commands = map[byte]struct {
	name string
	run  func(d *device, c []byte) ([]byte, verdict)
}{
	1:  {"CREATE_QP", (*device).createQP},
	2:  {"MODIFY_QP", (*device).modifyQP},
	3:  {"QUERY_QP", (*device).queryQP},
	4:  {"DESTROY_QP", (*device).destroyQP},
	5:  {"CREATE_AH", (*device).createAH},
	6:  {"DESTROY_AH", (*device).destroyAH},
	7:  {"REG_MR", (*device).register},
	8:  {"DEREG_MR", func(d *device, c []byte) ([]byte, verdict) { return remove(d.regions, le.Uint32(c[4:])) }},
	9:  {"CREATE_CQ", (*device).createCQ},
	10: {"DESTROY_CQ", (*device).destroyCQ},
	11: {"GET_FEATURE", (*device).feature},
	12: {"SET_FEATURE", func(*device, []byte) ([]byte, verdict) { return nil, done }},
	13: {"GET_STATS", (*device).statistics},
	14: {"ALLOC_PD", func(d *device, _ []byte) ([]byte, verdict) { return answerNumber(insert(d.pds, maxPDs, &struct{}{})) }},
	15: {"DEALLOC_PD", func(d *device, c []byte) ([]byte, verdict) { return remove(d.pds, le.Uint16(c[4:])) }},
	16: {"ALLOC_UAR", func(d *device, _ []byte) ([]byte, verdict) { return answerNumber(insert(d.uars, maxUARs, &struct{}{})) }},
	17: {"DEALLOC_UAR", func(d *device, c []byte) ([]byte, verdict) { return remove(d.uars, le.Uint16(c[4:])) }},
	18: {"CREATE_EQ", (*device).createEQ},
	19: {"DESTROY_EQ", func(d *device, c []byte) ([]byte, verdict) { return remove(d.eqs, le.Uint16(c[4:])) }},
}

type answer struct {
	ID       uint16
	Status   verdict
	Phase    byte
	_        uint16
	Consumed uint16
	Body     [commandBytes - 8]byte
}

// runCommands runs the admin queue up to the index in its doorbell.
func (d *device) runCommands(end uint16) {
	r := d.registers[:]
	base, depth := le.Uint64(r[regCommands:]), uint64(le.Uint16(r[regCommands+8:]))
	d.answers = ring{le.Uint64(r[regAnswers:]), uint64(le.Uint16(r[regAnswers+8:])), commandBytes, d.answers.produced}
	if depth == 0 || d.answers.depth == 0 {
		d.Misusef("%v: admin doorbell without queues", d)
		return
	}
	for uint16(d.answers.produced) != end {
		c := d.dma(base+d.answers.produced%depth*commandBytes, commandBytes)
		a := answer{ID: le.Uint16(c), Status: unsupported}
		if command, known := commands[c[2]]; known {
			body, status := command.run(d, c)
			d.Tracef("%v: %s %x: status %d, %x", d, command.name, c, status, body)
			a.Status = status
			copy(a.Body[:], body)
		}
		address, phase := d.answers.next()
		a.Phase, a.Consumed = phase, uint16(d.answers.produced)
		d.publish(address, pack(a))
	}
	if r[regMask]&1 == 0 {
		d.function.Interrupt(int(r[regAnswers+11]) % vectors)
	}
}
