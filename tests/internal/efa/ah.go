package efa

// An ah is shared by all handles of one PD for one address.
type ah struct {
	gid   gid
	pd    uint16
	users int
}

const noAH = 0xffff

func (d *device) findAH(pd uint16, address gid) uint16 {
	for n, a := range d.ahs {
		if a.pd == pd && a.gid == address {
			return n
		}
	}
	return noAH
}

func (d *device) createAH(c []byte) ([]byte, verdict) {
	address, pd := gid(c[4:]), le.Uint16(c[20:])
	if d.pds[pd] == nil || address[0] != 0xfe || address[1] != 0x80 {
		return nil, illegal
	}
	if n := d.findAH(pd, address); n != noAH {
		d.ahs[n].users++
		return answerNumber(n, done)
	}
	return answerNumber(insert(d.ahs, maxAHs, &ah{address, pd, 1}))
}

func (d *device) destroyAH(c []byte) ([]byte, verdict) {
	n := le.Uint16(c[4:])
	a := d.ahs[n]
	if a == nil || a.pd != le.Uint16(c[6:]) {
		return nil, illegal
	}
	a.users--
	if a.users == 0 {
		delete(d.ahs, n)
	}
	return nil, done
}
