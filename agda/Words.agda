{-# OPTIONS --cubical --safe #-}
-- Words with inverses, and their equality in a group that is given by relations.
module Words where

open import Prelude

private variable
  G : Type

data Letter (G : Type) : Type where
  go back : G → Letter G

Word : Type → Type
Word G = List (Letter G)

inverse : Letter G → Letter G
inverse (go g) = back g
inverse (back g) = go g

-- The generators of the torus, the wedge and the Klein bottle.
data Two : Type where
  α β : Two

Relations : Type → Type₁
Relations G = Word G → Word G → Type

data Free {G : Type} : Relations G where

-- The least congruence in which inverses cancel and the relations hold.
data Equal {G : Type} (R : Relations G) : Relations G where
  same : ∀ {u} → Equal R u u
  turned : ∀ {u v} → Equal R u v → Equal R v u
  chained : ∀ {u v w} → Equal R u v → Equal R v w → Equal R u w
  joined : ∀ {u v u′ v′} → Equal R u u′ → Equal R v v′ → Equal R (u ++ v) (u′ ++ v′)
  cancelled : ∀ x → Equal R (x ∷ inverse x ∷ []) []
  related : ∀ {u v} → R u v → Equal R u v

-- Letters that act on a type in keeping with the relations make equal words act alike.
module Action {G S : Type} {R : Relations G} (act : Letter G → S → S)
  (undoes : ∀ x s → act x (act (inverse x) s) ≡ s)
  (obeys : ∀ {u v} → R u v → ∀ s → foldr act s u ≡ foldr act s v) where

  in-turn : ∀ u v s → foldr act s (u ++ v) ≡ foldr act (foldr act s v) u
  in-turn [] v s = refl
  in-turn (x ∷ u) v s = cong (act x) (in-turn u v s)

  alike : ∀ {u v} → Equal R u v → ∀ s → foldr act s u ≡ foldr act s v
  alike same s = refl
  alike (turned p) s = sym (alike p s)
  alike (chained p q) s = alike p s ∙ alike q s
  alike (joined {u} {v} {u′} {v′} p q) s =
    in-turn u v s ∙ (λ i → alike p (alike q s i) i) ∙ sym (in-turn u′ v′ s)
  alike (cancelled x) s = undoes x s
  alike (related r) s = obeys r s
