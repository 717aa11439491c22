//! Declares C structs and constants along with a description of each.

pub struct Struct {
    pub c_type: &'static str,
    pub size: usize,
    pub fields: &'static [Field],
}

/// One called `base` or `unused_*` stands for a run of members in C.
pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
}

/// `name { fields }` is `struct name`. A type with no name in C says `in parent.member`.
macro_rules! structs {
    ($(
        $(#[$doc:meta])* $name:ident $(in $parent:ident $(.$member:ident)+)? {
            $($(#[$field_doc:meta])* $field:ident: $type:ty),* $(,)?
        }
    )*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub struct $name { $($(#[$field_doc])* pub $field: $type),* }
        )*

        pub(crate) const LAYOUT: &[$crate::layout::Struct] = &[$($crate::layout::Struct {
            c_type: structs!(@c_type $name $($parent $($member)+)?),
            size: size_of::<$name>(),
            fields: &[$($crate::layout::Field {
                name: stringify!($field),
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            }),*],
        }),*];
    };
    (@c_type $name:ident) => { concat!("struct ", stringify!($name)) };
    (@c_type $name:ident $parent:ident $($member:ident)+) => {
        concat!("typeof((struct ", stringify!($parent), "){}", $(".", stringify!($member),)+ ")")
    };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*

        pub const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}
