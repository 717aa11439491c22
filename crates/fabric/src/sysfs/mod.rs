//! The `sys` and `dev` trees that programs see, as real files. The library redirects paths here.
//!
//! A node gets its trees when a program is first run on it.

mod directory;
mod layout;

pub use directory::remove_unlocked;

use crate::ports::Ports;
use crate::traffic::Totals;
use directory::{FabricDirectory, Mirror};
use protocol::{DeviceDescription, NodeId};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How stale a counter can be when it is read by a way that the library does not see.
const COUNTER_PERIOD: Duration = Duration::from_millis(250);

struct Tree {
    description: DeviceDescription,
    name: String,
    attributes: Mirror,
    counters: Mirror,
    watched: bool,
}

pub struct Trees {
    directory: FabricDirectory,
    trees: FxHashMap<NodeId, Tree>,
    counters_due: Option<Instant>,
}

impl Trees {
    pub fn new(parent: &Path) -> io::Result<Self> {
        let directory = FabricDirectory::create(parent)?;
        Ok(Self { directory, trees: FxHashMap::default(), counters_due: None })
    }

    /// The directory that holds a host's trees.
    pub fn root_of(
        &mut self,
        node: NodeId,
        ports: &dyn Ports,
        totals: &Totals,
    ) -> io::Result<PathBuf> {
        let root = self.directory.path().join(node.0.to_string());
        if let Entry::Vacant(slot) = self.trees.entry(node) {
            let description = ports.describe(node).ok_or(io::ErrorKind::NotFound)?;
            let name = ports.node_name(node);
            let (mut attributes, mut counters) = (Mirror::new(&root), Mirror::new(&root));
            attributes.show(layout::attributes(&description, &name))?;
            counters.show(layout::counters(node, &description, totals))?;
            slot.insert(Tree { description, name, attributes, counters, watched: false });
        }
        Ok(root)
    }

    /// The hosts that programs have run on.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.trees.keys().copied()
    }

    /// What cannot be written now, on a full disk say, is tried again with the next change.
    pub fn show_ports(&mut self, ports: &dyn Ports) {
        for (&node, tree) in &mut self.trees {
            let Some(description) = ports.describe(node) else { continue };
            let name = ports.node_name(node);
            if (&description, &name) != (&tree.description, &tree.name)
                && tree.attributes.show(layout::attributes(&description, &name)).is_ok()
            {
                (tree.description, tree.name) = (description, name);
            }
        }
    }

    /// From now on, keeps the node's counters up to date.
    pub fn watch_counters(&mut self, node: NodeId) {
        if let Some(tree) = self.trees.get_mut(&node) {
            tree.watched = true;
        }
    }

    pub fn show_counters(&mut self, totals: &Totals) {
        for (&node, tree) in self.trees.iter_mut().filter(|(_, tree)| tree.watched) {
            let _ = tree.counters.show(layout::counters(node, &tree.description, totals));
            self.counters_due = Some(Instant::now() + COUNTER_PERIOD);
        }
    }

    pub fn counters_due(&self) -> Option<Instant> {
        self.counters_due
    }
}
