// Checks a head, a proof or a bundle's records with Go's own sumdb packages.
//
//	check KEY FILE [EARLIER-HEAD]
package main

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		fmt.Println("refused:", err)
		os.Exit(1)
	}
}

func read(name string) string { return string(must(os.ReadFile(name))) }

func open(signed string) tlog.Tree {
	key := must(note.NewVerifier(strings.TrimSpace(read(os.Args[1]))))
	lines := strings.Split(must(note.Open([]byte(signed), note.VerifierList(key))).Text, "\n")
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

// A proof's number, which ends the first of these lines, and its hashes.
func parse(lines []string) (number int64, hashes []tlog.Hash) {
	for _, line := range lines[1:] {
		hashes = append(hashes, must(tlog.ParseHash(line)))
	}
	return must(strconv.ParseInt(strings.Fields(lines[0])[1], 10, 64)), hashes
}

func bundle(lines []string) {
	var first struct{ Head string }
	check(json.Unmarshal([]byte(lines[1]), &first))
	tree, count := open(first.Head), 0
	for _, line := range lines[2 : len(lines)-2] {
		var it struct {
			Record int64
			Leaf   string
			Proof  []byte
		}
		if check(json.Unmarshal([]byte(line), &it)); it.Leaf != "" {
			var proof tlog.RecordProof
			for at := 0; at < len(it.Proof); at += 32 {
				proof = append(proof, *(*tlog.Hash)(it.Proof[at:]))
			}
			check(tlog.CheckRecord(proof, tree.N, tree.Hash, it.Record, tlog.RecordHash([]byte(it.Leaf))))
			count++
		}
	}
	fmt.Println("bundle", count)
}

func main() {
	text := read(os.Args[2])
	top, signed, _ := strings.Cut(text, "\n\n")
	lines := strings.Split(top, "\n")
	switch {
	case lines[0] == "libos bundle 1":
		bundle(lines)
	case lines[0] == "c2sp.org/tlog-proof@v1":
		leaf := must(base64.StdEncoding.DecodeString(strings.TrimPrefix(lines[1], "extra ")))
		index, hashes := parse(lines[2:])
		tree := open(signed)
		check(tlog.CheckRecord(hashes, tree.N, tree.Hash, index, tlog.RecordHash(leaf)))
		fmt.Println("record", index)
	case strings.HasPrefix(top, "old "):
		size, hashes := parse(lines)
		tree := open(signed)
		check(tlog.CheckTree(hashes, tree.N, tree.Hash, size, open(read(os.Args[3])).Hash))
		fmt.Println("extends", size)
	default:
		fmt.Println("head", open(text).N)
	}
}
