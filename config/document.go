package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxFileSize = 1 << 20

func readText(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	b, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if err != nil {
		return "", err
	} else if len(b) > maxFileSize {
		return "", fmt.Errorf("%s is larger than the limit of 1 MiB", path)
	}
	b, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), b)
	return string(b), err
}

// parseDocument returns a file's syntax tree, in YAML's terms whatever its format. Viper's own
// readers would not do: they turn 0002000000001234 into another number, and drop repeated keys.
func parseDocument(path, text string) (*yaml.Node, error) {
	switch strings.ToLower(filepath.Ext(path)) {
	case ".toml":
		return parseTOML(text)
	case ".json":
		return parseJSON(text)
	default:
		return parseYAML(text)
	}
}

func parseYAML(text string) (*yaml.Node, error) {
	found, decoder := &yaml.Node{Kind: yaml.MappingNode}, yaml.NewDecoder(strings.NewReader(text))
	for {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return found, nil
		case err != nil:
			return nil, fmt.Errorf("%w (indent with spaces, and quote a value that starts with [ or ends in a colon)", err)
		case isNull(document.Content[0]):
		case len(found.Content) > 0:
			return nil, fmt.Errorf("line %d starts a second document, and there can be only one", document.Line)
		default:
			found = document.Content[0]
		}
	}
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

// converted is the tag of a number whose spelling is lost, or is not text in its format.
const converted = "!converted"

func parseTOML(text string) (*yaml.Node, error) {
	var document map[string]any
	err := toml.Unmarshal([]byte(text), &document)
	if e, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := e.Position()
		err = fmt.Errorf("line %d: %w (quote every ID, address and duration)", line, err)
	}
	return fromTOML(document), err
}

func fromTOML(value any) *yaml.Node {
	n := &yaml.Node{Kind: yaml.ScalarNode}
	switch v := value.(type) {
	case map[string]any:
		n.Kind = yaml.MappingNode
		for _, key := range slices.Sorted(maps.Keys(v)) {
			n.Content = append(n.Content, fromTOML(key), fromTOML(v[key]))
		}
	case []any:
		n.Kind = yaml.SequenceNode
		for _, item := range v {
			n.Content = append(n.Content, fromTOML(item))
		}
	case string:
		n.Value = v
	default:
		n.Tag, n.Value = converted, fmt.Sprint(v)
	}
	return n
}

func parseJSON(text string) (*yaml.Node, error) {
	err := json.Unmarshal([]byte(text), new(json.RawMessage)) // which also bounds the depth
	if e, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("line %d: %w (quote every ID, address and duration)", 1+strings.Count(text[:e.Offset], "\n"), err)
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	line := 1
	var next func() *yaml.Node
	next = func() *yaml.Node {
		from := decoder.InputOffset()
		token, _ := decoder.Token()
		line += strings.Count(text[from:decoder.InputOffset()], "\n")
		n := &yaml.Node{Kind: yaml.ScalarNode, Line: line, Value: fmt.Sprint(token)}
		switch token := token.(type) {
		case json.Delim:
			n.Kind = cmp.Or(map[json.Delim]yaml.Kind{'{': yaml.MappingNode, '[': yaml.SequenceNode}[token], yaml.DocumentNode)
			for n.Kind != yaml.DocumentNode {
				child := next()
				if child.Kind == yaml.DocumentNode { // the closing bracket
					break
				}
				n.Content = append(n.Content, child)
			}
		case json.Number:
			n.Tag = converted
		case nil:
			n.Tag = "!!null"
		}
		return n
	}
	return next(), err
}
