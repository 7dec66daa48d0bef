//! Whether a command gives the same result whenever it is run on the same documents.

use std::{collections::HashSet, sync::LazyLock};

use crate::value::{Tag, Value};

/// The stages, operators and accumulators that read nothing but their input. It is a list of those, and not of the
/// others, so that one which a later server adds is not cached.
const OPERATORS: &str = "\
    addFields bucket bucketAuto count densify facet fill group limit match project redact replaceRoot replaceWith set \
    setWindowFields skip sort sortByCount unset unwind natural \
    all and bitsAllClear bitsAllSet bitsAnyClear bitsAnySet box center centerSphere comment elemMatch eq exists expr \
    geoIntersects geometry geoWithin gt gte in jsonSchema lt lte mod ne nin nor not options or polygon regex size type \
    caseSensitive diacriticSensitive language search text \
    addToSet avg bottom bottomN first firstN last lastN max maxN median mergeObjects min minN percentile push \
    stdDevPop stdDevSamp sum top topN \
    abs acos acosh add asin asinh atan atan2 atanh bitAnd bitNot bitOr bitXor ceil cos cosh degreesToRadians divide exp \
    floor ln log log10 multiply pow radiansToDegrees round sin sinh sqrt subtract tan tanh trunc \
    allElementsTrue anyElementTrue arrayElemAt arrayToObject concatArrays filter indexOfArray isArray map objectToArray \
    range reduce reverseArray setDifference setEquals setIntersection setIsSubset setUnion slice sortArray zip \
    binarySize bsonSize cmp cond const getField ifNull let literal setField switch unsetField \
    dateAdd dateDiff dateFromParts dateFromString dateSubtract dateToParts dateToString dateTrunc dayOfMonth dayOfWeek \
    dayOfYear hour isoDayOfWeek isoWeek isoWeekYear millisecond minute month second tsIncrement tsSecond week year \
    concat indexOfBytes indexOfCP ltrim regexFind regexFindAll regexMatch replaceAll replaceOne rtrim split strcasecmp \
    strLenBytes strLenCP substr substrBytes substrCP toLower toUpper trim \
    convert isNumber toBool toDate toDecimal toDouble toInt toLong toObjectId toString toUUID";

/// The system variables that do not tell of the time, the user or the server.
const VARIABLES: [&[u8]; 6] = [b"ROOT", b"CURRENT", b"REMOVE", b"DESCEND", b"KEEP", b"PRUNE"];

static KNOWN: LazyLock<HashSet<&[u8]>> = LazyLock::new(|| OPERATORS.split(' ').map(str::as_bytes).collect());

/// Errs on the safe side: a literal that only looks like an unknown operator or variable counts as one.
pub fn is_repeatable(value: Value) -> bool {
    if let Some(fields) = value.nested() {
        let is_known = |name: &[u8]| name.strip_prefix(b"$").is_none_or(|operator| KNOWN.contains(operator));
        return fields.iter().all(|(name, value)| is_known(name) && is_repeatable(value));
    }
    let path = matches!(value.tag, Tag::String | Tag::Symbol).then(|| value.text().strip_prefix(b"$$")).flatten();
    let variable = path.and_then(|path| path.split(|byte| *byte == b'.').next());
    // The names of a client's own variables cannot start with a capital.
    variable.is_none_or(|name| !name.first().is_some_and(u8::is_ascii_uppercase) || VARIABLES.contains(&name))
}
