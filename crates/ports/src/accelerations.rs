//! The faster ways to move data. Each gives the plain path's results, and can be forced on or off.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Setting {
    #[default]
    Auto,
    /// Whenever it is possible.
    On,
    Off,
}

impl Setting {
    #[inline(always)]
    pub fn applies(self, pays: impl FnOnce() -> bool) -> bool {
        match self {
            Self::Auto => pays(),
            Self::On => true,
            Self::Off => false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Accelerations {
    pub shortcuts: Setting,
    pub views: Setting,
    pub loans: Setting,
    pub joint_copies: Setting,
    pub huge_pages: Setting,
}

const NAMES: [&str; 5] = ["shortcuts", "views", "loans", "joint-copies", "huge-pages"];

impl FromStr for Accelerations {
    type Err = String;

    /// Reads a list such as `all=off,loans=on`, in which later entries count for more.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut settings = [Setting::Auto; NAMES.len()];
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            let setting = match value.trim() {
                "auto" => Setting::Auto,
                "on" => Setting::On,
                "off" => Setting::Off,
                _ => return Err(format!("{entry:?} does not end in =on, =off or =auto")),
            };
            match (name.trim(), NAMES.iter().position(|&known| known == name.trim())) {
                (_, Some(index)) => settings[index] = setting,
                ("all", _) => settings.fill(setting),
                (name, _) => {
                    return Err(format!("{name:?} is not one of all, {}", NAMES.join(", ")));
                }
            }
        }
        let [shortcuts, views, loans, joint_copies, huge_pages] = settings;
        Ok(Self { shortcuts, views, loans, joint_copies, huge_pages })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_entries_override_and_wrong_ones_are_named() {
        let read: Accelerations = "all=off, loans = on,views=auto,".parse().unwrap();
        assert_eq!(
            [read.shortcuts, read.loans, read.views],
            [Setting::Off, Setting::On, Setting::Auto]
        );
        assert_eq!("".parse(), Ok(Accelerations::default()));
        assert!("loan=on".parse::<Accelerations>().unwrap_err().contains("\"loan\" is not one of"));
        assert!("loans".parse::<Accelerations>().unwrap_err().contains("does not end in"));
    }
}
