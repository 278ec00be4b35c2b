package main

import (
	"maps"
	"strings"
	"testing"
)

func TestMembersFileAsPeopleWriteIt(t *testing.T) {
	want := map[int]string{0: "node1:7000", 1: "10.0.0.2:7475", 2: "[fd00::3]:7475"}
	plain := "node1:7000\n10.0.0.2\nfd00::3\n"
	for _, text := range []string{
		plain,
		"\ufeff# cluster\r\n\r\n  Node1:07000\t# root\r\n10.0.0.2:7475#x\r\n\u00a0[FD00:0::3]",
		"node1:7000\r[10.0.0.2]\u200b\r[fd00::3]:7475\r\x1a",
		"\xff\xfe" + strings.Join(strings.Split(plain, ""), "\x00") + "\x00",
		"\xfe\xff\x00" + strings.Join(strings.Split(plain, ""), "\x00"),
	} {
		if got, err := new(membersFile).parse([]byte(text)); err != nil || !maps.Equal(got, want) {
			t.Errorf("%q gives %v, %v", text, got, err)
		}
	}
}

func TestHostFilesOfOtherPrograms(t *testing.T) {
	want := map[int]string{0: "n08:7475", 1: "n10:7475", 2: "10.0.0.3:7475"}
	for name, text := range map[string]string{
		"Open MPI": "n08 slots=4 max_slots=8\nme@n10\tslots = 2 # small\n10.0.0.3 slots=1#\n",
		"Slurm":    "n[08,10] # two\n10.0.0.[3]\n",
		"PBS":      "n08\nn08\nn10\nN08\n10.0.0.3\n10.0.0.3\n",
		"MPICH":    "n08:4 binding=user:0,2\nn10:2048\nn08:4\n10.0.0.3:1 ifhn=x\n",
		"Ansible": "; hosts\nn08:2222\n[web] # front\nn[08:10:2] note='a # b' x=\n[web:vars]\nansible_user=me\n" +
			"[all:children]\nweb\ndb\n[db]\nn10\ndb-[a:a]\n[more]\ndb-a ansible_host=\"10.0.0.3\" ansible_port=22\n[empty]\n",
	} {
		file := membersFile{slots: name == "MPICH"}
		if got, err := file.parse([]byte(text)); err != nil || !maps.Equal(got, want) || file.doubt != "" {
			t.Errorf("%s's file gives %v, %v, and the doubt %q", name, got, err, file.doubt)
		}
	}
}

func TestMembersFileMistakes(t *testing.T) {
	for text, complaint := range map[string]string{
		"# nobody\n":                    "no address",
		"[web]\n":                       "no address",
		"a\n\nA:7475":                   "lines 1 and 3",
		"[w]\na\nb ansible_host=a":      "one name for each host",
		"a\nb c":                        `line 2: "b c" is more than an address`,
		"a:1,b:1":                       "one a line",
		"slots=4":                       "more than an address",
		"a:0":                           "port from 1",
		"a:65536":                       "port from 1",
		"a:":                            "port from 1",
		":7000":                         "not an address",
		"10.0.0.256":                    "not an address",
		"10.0.0.1.7000":                 "not an address",
		"0.0.0.0:7000":                  "not an address",
		"a ansible_host='{{ ip }}'":     "not an address",
		"a\x1b[2J":                      `a\x1b[2J`,
		"node[04-01,07]":                "ends before it starts",
		"all:\n  hosts:\n    a:\n":      "YAML",
		"n[4:1]":                        "ends before it starts",
		"n[0:999999999]x[0:999999999]":  "more than 262144 hosts",
		strings.Repeat("n[1:1]", 10000): "too long",
		strings.Repeat("#", 2<<20):      "over 1 MiB",
	} {
		if _, err := new(membersFile).parse([]byte(text)); err == nil || !strings.Contains(err.Error(), complaint) {
			t.Errorf("%.30q gives %v, want %q", text, err, complaint)
		}
	}
}
