//! What identifiers hear when the device under them changes or goes.

use super::identifier::Stage;
use super::{ChannelId, Event, EventKind, Handle, Manager};
use crate::cm::{Directory, LocalPort};

impl Manager {
    /// Tells identifiers whose interface has a new hardware address (`cma_netdev_change`), or has
    /// been deleted, which removes Soft-RoCE's device too.
    pub fn follow_interfaces(&mut self, directory: &impl Directory) {
        for (handle, port) in self.on_devices() {
            match directory.hardware_address(port.interface) {
                None => self.orphan(handle),
                Some(same) if same == port.hardware_address => {}
                Some(hardware_address) => {
                    self.get_mut(handle).device = Some(LocalPort { hardware_address, ..port });
                    self.post(Event::new(handle, EventKind::AddressChange));
                }
            }
        }
    }

    /// As in `cma_process_remove`, a listener on the wildcard hears nothing.
    pub fn remove_device(&mut self, is_struck: impl Fn(ChannelId) -> bool) {
        for (handle, _) in self.on_devices() {
            if is_struck(self.get(handle).channel) {
                self.orphan(handle);
            }
        }
    }

    /// Whether any identifier has lost its device and is yet to be destroyed.
    pub fn has_orphans(&self) -> bool {
        self.identifiers.iter().any(|(_, id)| id.is_orphan())
    }

    /// Those that a program knows of, and that are bound to a device.
    fn on_devices(&self) -> Vec<(Handle, LocalPort)> {
        let known = self.identifiers.iter().filter(|(_, id)| id.announced && !id.is_orphan());
        known.filter_map(|(index, id)| Some((Handle(index as u32), id.device?))).collect()
    }

    fn orphan(&mut self, handle: Handle) {
        self.let_go(handle);
        self.post(Event::new(handle, EventKind::DeviceRemoval));
        self.get_mut(handle).stage = Stage::Orphaned;
    }
}
