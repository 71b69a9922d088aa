package kmod

import (
	"bytes"
	"encoding/hex"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestMissingPutsDependenciesFirstAndSkipsLoadedModules(t *testing.T) {
	for _, lib := range []string{"lib", "usr/lib"} {
		root := t.TempDir()
		for name, text := range map[string]string{
			"proc/sys/kernel/osrelease":          "6.1\n",
			lib + "/modules/6.1/modules.dep":     "a/top-most.ko.xz: a/half.ko a/live.ko a/base.ko\na/base.ko:\n",
			lib + "/modules/6.1/modules.builtin": "kernel/fs/built-in.ko\n",
			"sys/module/live/initstate":          "live\n",
			"sys/module/half/initstate":          "coming\n",
		} {
			file := filepath.Join(root, name)
			check.NoError(t, os.MkdirAll(filepath.Dir(file), 0o755))
			check.NoError(t, os.WriteFile(file, []byte(text), 0o600))
		}
		index := NewIndex(root)

		files, err := index.missing("top_most")
		check.NoError(t, err)
		names := strings.ReplaceAll(strings.Join(files, " "), filepath.Join(root, lib, "modules/6.1/a")+"/", "")
		check.Equal(t, names, "base.ko half.ko top-most.ko.xz")

		files, err = index.missing("built_in")
		check.That(t, err == nil && len(files) == 0, "a built-in module needs %q: %v", files, err)
		_, err = index.missing("absent")
		check.That(t, err != nil, "an absent module is no error")
	}
}

func TestAnAlgorithmForTheProcessorComesFirst(t *testing.T) {
	index := &Index{dependencies: func() string {
		return "kernel/crypto/crc_generic.ko:\nkernel/arch/x86/crypto/crc-intel.ko:\n"
	}}
	check.DeepEqual(t, index.fastestFirst([]string{"crc_generic", "crc_intel"}), []string{"crc_intel", "crc_generic"})
}

// The samples are from the tools, with the options of the kernel's build.
func TestDecompress(t *testing.T) {
	for extension, sample := range map[string]string{
		".xz": "fd377a585a0000016922de360200210110000000a8708e860100056d6f64756c" +
			"650000002826240c00011a06c5eac8799042990d010000000001595a",
		".gz":  "1f8b0800000000000003cbcd4f29cd4905002826240c06000000",
		".zst": "28b52ffd04583100006d6f64756c655d89a98d",
	} {
		packed, err := hex.DecodeString(sample)
		check.NoError(t, err)
		image, err := decompress(bytes.NewReader(packed), extension)
		check.NoError(t, err)
		check.Equal(t, string(image), "module")

		_, err = decompress(bytes.NewReader(packed[:len(packed)-3]), extension)
		check.That(t, err != nil, "a file in %s that is cut short is no error", extension)
	}
}
