-- A page of the members that all the sorted sets in KEYS share, highest score first.
-- It walks the smallest set, and stops as soon as the page is full.

local sets, found, skip = {}, {}, request.offset
for i = 2, #KEYS do sets[i - 1] = {key = KEYS[i], size = call('ZCARD', KEYS[i])} end
table.sort(sets, function(a, b) return a.size < b.size end)

local total = call('ZCOUNT', sets[1].key, request.since, '+inf')
for first = 0, total - 1, 1000 do
  local members = call('ZREVRANGE', sets[1].key, first, math.min(first + 999, total - 1))
  for i = 2, #sets do
    local kept, scores = {}, #members > 0 and call('ZMSCORE', sets[i].key, unpack(members))
    for j, member in ipairs(members) do
      if scores[j] then kept[#kept + 1] = member end
    end
    members = kept
  end
  for _, member in ipairs(members) do
    if #found >= request.limit then return found end
    if skip > 0 then skip = skip - 1 else found[#found + 1] = member end
  end
end
return found
