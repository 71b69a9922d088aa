package main

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/reservation"
)

// completionPatience is our choice: how long a key press may wait for the daemon.
const completionPatience = time.Second

// flagWords holds the words that a flag takes, in whichever command has it.
var flagWords = map[string][]string{
	"initiator-ext":  {"auto", "none", "target-guid", "reversed", "id-ext"},
	"initiator-guid": {"port", "node"},
	"io-class":       {"0100", "ff00"},
	"log-level":      {"debug", "info", "warn", "error"},
	"type":           reservation.TypeNames(),
}

// addCompletion needs the finished tree, with its output set. No completion starts the daemon or sends a packet.
func (a *app) addCompletion(root *cobra.Command) {
	configure := root.PersistentPreRunE
	root.PersistentPreRunE = func(cmd *cobra.Command, args []string) error {
		if cmd.Name() == cobra.ShellCompRequestCmd || cmd.HasParent() && cmd.Parent().Name() == "completion" {
			return nil // a broken configuration must not break the shell
		}
		return configure(cmd, args)
	}
	root.InitDefaultCompletionCmd("completion")
	for _, cmd := range root.Commands() {
		if cmd.Name() == "completion" {
			shell, _, _ := cmd.Find([]string{"powershell"})
			cmd.RemoveCommand(shell)
			cmd.Short = "Print the completion script for bash, zsh or fish"
			cmd.Long = cmd.Short + ". To see how to install it, add --help after the shell's name."
			cmd.Example = "  source <(srpinit completion bash)"
			cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() } // so an unknown shell is bad usage
		}
	}
	a.complete(root)
}

// complete goes by the placeholders of the help texts, so a new command or flag needs no entry here.
func (a *app) complete(cmd *cobra.Command) {
	switch {
	case cmd.ValidArgsFunction != nil || cmd.HasSubCommands() || strings.Contains(cmd.Use, "FILE"):
	case strings.Contains(cmd.Use, "WHAT"):
		cmd.ValidArgsFunction = a.completeSessions
	default:
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if placeholder, _ := pflag.UnquoteUsage(flag); !slices.Contains([]string{"", "FILE", "PATH", "DIR"}, placeholder) {
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, flagCompletion(flag.Name)) // a command's own comes first
		}
	})
	for _, child := range cmd.Commands() {
		a.complete(child)
	}
}

func flagCompletion(name string) cobra.CompletionFunc {
	return func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		words, directive := flagWords[name], cobra.ShellCompDirectiveNoFileComp
		switch name {
		case "frontend":
			for _, kind := range backend.Frontends {
				words = append(words, string(kind))
			}
		case "via":
			words = rdmaPorts()
		case "set":
			for _, key := range config.Keys() {
				words = append(words, key+"=")
			}
			directive |= cobra.ShellCompDirectiveNoSpace
		}
		return beginningWith(typed, words), directive
	}
}

func beginningWith(typed string, words []string) []string {
	return slices.DeleteFunc(slices.Clone(words), func(word string) bool { return !strings.HasPrefix(word, typed) })
}

func rdmaPorts() (ports []string) {
	devices := sysfs.At(env.Root, "sys/class/infiniband")
	for _, device := range devices.List("", "*") {
		for _, number := range devices.List(device+"/ports", "*") {
			ports = append(ports, device+":"+number)
		}
	}
	return ports
}

// completeSessions offers the paths, devices and sockets that status would show, each with its target.
func (a *app) completeSessions(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	return a.completeFromHost(cmd, typed, func(ctx context.Context, host *attach.Host) []string {
		attached, _ := host.Attached(ctx) // what can be listed is offered
		return sessionWords(attached, args)
	})
}

// completePorts offers the local ports and the target ports that can be drained.
func (a *app) completePorts(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	return a.completeFromHost(cmd, typed, func(ctx context.Context, host *attach.Host) []string {
		attached, _ := host.AttachedAnywhere(ctx) // what can be listed is offered
		return without(attach.PortsOf(attached), drainedPorts(host))
	})
}

// completeDrained offers the ports that are drained.
func (a *app) completeDrained(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	return a.completeFromHost(cmd, typed, func(_ context.Context, host *attach.Host) []string {
		return without(drainedPorts(host), args)
	})
}

func without(words, unwanted []string) []string {
	return slices.DeleteFunc(words, func(word string) bool { return slices.Contains(unwanted, word) })
}

// completeFromHost offers the words that list returns in time.
func (a *app) completeFromHost(
	cmd *cobra.Command, typed string, list func(context.Context, *attach.Host) []string,
) ([]string, cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), completionPatience)
	defer cancel()
	found := make(chan []string, 1)
	go func() { // a daemon that hangs is waited for past any deadline
		var words []string
		a.tracePath = ""
		if a.configure(cmd, nil) == nil {
			_ = a.withHost(ctx, func(ctx context.Context, host *attach.Host) error {
				words = list(ctx, host)
				return nil
			})
		}
		found <- words
	}()
	select {
	case words := <-found:
		return beginningWith(typed, words), cobra.ShellCompDirectiveNoFileComp
	case <-ctx.Done():
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
}

func sessionWords(attached []backend.Attachment, named []string) (words []string) {
	targets := make(map[string]string)
	for _, s := range attached {
		target := strings.TrimSpace(s.IOCGUID.String() + " " + s.Address)
		targets[s.Name], targets[s.Socket] = target, target
		for _, d := range s.Disks {
			targets[d.Device] = target
		}
	}
	for _, name := range slices.Sorted(maps.Keys(targets)) {
		if name != "" && !slices.Contains(named, name) {
			words = append(words, cobra.CompletionWithDesc(name, targets[name]))
		}
	}
	return words
}
