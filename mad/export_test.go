package mad

var FromWire = message

func Encode(m Message) []byte { return new(m.mad()).Append(nil) }
